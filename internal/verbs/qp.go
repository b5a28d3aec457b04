package verbs

// Caps are the capacities of a QP.
type Caps struct {
	SendDepth  int
	RecvDepth  int
	InlineSize int
}

// A QP is a reliable-connected queue pair with the one CQ that serves both of
// its queues. The caller serialises Post, Poll and Arm, which never block.
type QP interface {
	// Post posts recvs and then sends. Any failure is fatal to the connection,
	// and leaves unknown how much was posted.
	//
	// A completion that Post itself produces may raise no event, so poll after
	// posting signalled work and before sleeping.
	Post(recvs []RecvWR, sends []SendWR) error
	// Poll fills out with completions. busy says that the provider did work,
	// whether or not any of it completed. An error is fatal to the connection.
	Poll(out []Completion) (n int, busy bool, err error)
	// Arm asks for one event on the Channel, for completions that are added from
	// now on.
	Arm() error
	Channel() Channel

	// NewWindow allocates a type 2 memory window. It and CloseWindow can take as long
	// as the driver likes, and may overlap any call but the endpoint's Destroy.
	NewWindow() (*Window, error)
	// CloseWindow revokes the window's key and frees it, on a failed QP too. All windows
	// must be closed before the endpoint is destroyed.
	CloseWindow(*Window) error
}

// A Channel delivers the event of an armed CQ: to Handler.Completions, or once it is claimed,
// straight to a goroutine in Wait. The caller serialises Claim with the QP's methods.
type Channel interface {
	Claim() error
	// Wait blocks in Go's network poller until the event comes, and reports false
	// if it ends for another reason. It may overlap any call but another Wait.
	Wait() (fired bool)
	// Interrupt ends the Wait that is under way, or else the next one.
	Interrupt()
}

// MaxWindowSize is the most that mlx5 binds. Soft-RoCE would take more.
const MaxWindowSize int64 = 1 << 31

// A Window lets the peer of one QP reach one range.
type Window struct {
	// Key is what the peer presents, once the window is bound.
	Key uint32
	// Handle belongs to the provider.
	Handle any
}

// NextKey readies an invalidated window for another bind, which must change the key's
// low byte. The rest names the window.
func (w *Window) NextKey() { w.Key = w.Key&^0xff | (w.Key+1)&0xff }

// A RecvWR hands a buffer to the receive queue. Receives complete in order.
type RecvWR struct {
	ID     uint64
	Buf    []byte
	Region *Region
}

// Op is the operation of a SendWR.
type Op uint8

const (
	// OpSend sends Buf.
	OpSend Op = iota
	// OpSendInline sends Buf, and asks that it be copied during the post. A device may ignore
	// the request: give it a Region, and leave Buf alone until the slot is free.
	OpSendInline
	// OpRead fills Buf from the peer's memory at RemoteAddr. With an empty Buf it needs no key,
	// and completes once the peer's device has all that was sent before it.
	OpRead
	// OpWrite puts Buf into the peer's memory at RemoteAddr.
	OpWrite
	// OpBind binds Window to Buf, of at most MaxWindowSize bytes, for reading and if Writable for writing.
	OpBind
	// OpInvalidate revokes the key of Window, which must be bound. It needs Limits.Invalidates.
	OpInvalidate
)

// A SendWR is work for the send queue. It holds its slot until its own
// completion, or that of later signalled work, has been polled. Completions of
// different operations may come out of order.
type SendWR struct {
	ID uint64
	Op Op
	// Signal asks for a completion. Failed work completes without it too.
	Signal     bool
	Writable   bool
	RemoteKey  uint32
	RemoteAddr uint64
	Buf        []byte
	Region     *Region
	Window     *Window
}

// A Completion ends one work request. Unless Status is Success, only ID, Status
// and Vendor are defined.
type Completion struct {
	ID     uint64
	Status Status
	Vendor uint32
	// Size is the length of a received message.
	Size int
}
