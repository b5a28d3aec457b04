package verbs

// Limits is what a device can do.
type Limits struct {
	MaxQueueDepth int
	MaxCQDepth    int
	// MaxReadDepth is the lesser of the READs that a QP can issue and serve.
	MaxReadDepth int
	// InlineSize is the largest inline size worth asking for. No device says
	// what it will grant.
	InlineSize int
	Windows    WindowSupport
	// Invalidates says that OpInvalidate is safe, so that a window can be bound again.
	Invalidates bool
	// IWARP devices share TCP's ports, and need the target of a READ to be
	// remotely writable.
	IWARP bool
	// Pins says that registered memory counts against RLIMIT_MEMLOCK.
	Pins bool
	// QueueBytes is about how much the queues of one connection count against it too.
	QueueBytes int
	// KernelDriven says that the kernel moves the bytes on the host's own
	// processors, which a spinning waiter would take from it.
	KernelDriven bool
}

// Card reports whether the device is hardware, on which registering memory and allocating
// a window cost more than copying a large body does.
func (l Limits) Card() bool { return l.Pins && !l.KernelDriven }

// WindowSupport says how far a device confines a key.
type WindowSupport uint8

const (
	// NoWindows means that a key works for every QP of the device.
	NoWindows WindowSupport = iota
	// LooseWindows tie a key to one QP, but check a READ only against the region
	// under the window.
	LooseWindows
	// ExactWindows tie a key to one QP and one range.
	ExactWindows
)
