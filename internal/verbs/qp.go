package verbs

// Caps are the capacities of a QP.
type Caps struct {
	SendDepth  int
	RecvDepth  int
	InlineSize int
}

// A QP is a reliable-connected queue pair with the one CQ that serves both of
// its queues. No method blocks, and the caller serialises all of them.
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
	// Arm asks for one call of Handler.Completions, for completions that are
	// added from now on.
	Arm() error

	// NewWindow allocates a type 2 memory window, to be bound once.
	NewWindow() (*Window, error)
	// CloseWindow revokes the window's key. All windows must be closed before
	// the endpoint is destroyed.
	CloseWindow(*Window) error

	// CopyWindow makes an open window serve a copy of its bytes from now on. It needs
	// Limits.ReadCopies.
	CopyWindow(*Window)

	// Trim gives back the memory that the provider took for a burst.
	Trim()
}

// A Window lets the peer of one QP read one range.
type Window struct {
	// Key is what the peer presents, once the window is bound.
	Key uint32
	// Handle belongs to the provider.
	Handle any
}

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
	// OpSendInline sends Buf followed by Tail. Both are copied during the post,
	// and neither needs a region.
	OpSendInline
	// OpRead fills Buf from the peer's memory at RemoteAddr.
	OpRead
	// OpBind binds Window to Buf, for reading only.
	OpBind
)

// A SendWR is work for the send queue. It holds its slot until its own
// completion, or that of later signalled work, has been polled. Completions of
// different operations may come out of order.
type SendWR struct {
	ID uint64
	Op Op
	// Signal asks for a completion. Failed work completes without it too.
	Signal bool
	// Quiet says that the message need raise no event at the peer.
	Quiet      bool
	RemoteKey  uint32
	RemoteAddr uint64
	Buf, Tail  []byte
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
	// View, if not nil, holds a received message in place of the posted buffer,
	// which saves a provider that is not a DMA engine one copy. The peer can
	// still write to it. Each later RecvWR that is posted ends the oldest view.
	View []byte
}
