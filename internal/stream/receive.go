package stream

import "github.com/sluice-rdma/sluice/internal/link"

const (
	// A window opens from firstWindow, twice as fast as bytes arrive. A grant cannot
	// be taken back, so idle streams must not be promised much.
	firstWindow = 128 << 10
	// tightWindow is the least that new grants shrink to while the Budget is exceeded.
	tightWindow = 64 << 10
)

type inbound struct {
	// Offsets in the stream: consumed <= arrived <= limit.
	consumed, arrived, limit uint64
	// The window when it is fully open, at first, and when memory is short.
	window, first, tight uint64
	// heap holds unread bytes that are older than those still in the link's receives.
	heap                 chunks
	copiedOut, discarded uint64
	// discarding says that nobody will read any more.
	discarding bool
}

// leastWindow has room for a Unit even if a quarter of it is not worth a grant yet.
func (c *Config) leastWindow() int { return 2 * c.Unit }

// FirstWindow returns what the handshake grants.
func (c *Config) FirstWindow() int { return max(min(c.Window, firstWindow), c.leastWindow()) }

func newInbound(cfg Config) inbound {
	least := cfg.leastWindow()
	return inbound{
		limit: uint64(cfg.FirstWindow()), heap: chunks{budget: cfg.Budget},
		window: uint64(max(cfg.Window, least)), first: uint64(max(firstWindow, least)), tight: uint64(max(tightWindow, least)),
	}
}

// wanted returns the limit that is due, and the span that it is measured against.
func (in *inbound) wanted() (limit, span uint64) {
	window, ahead := in.window, in.arrived+in.first
	if in.heap.budget.exceeded() {
		window = min(window, max(in.tight, in.heap.budget.share()))
	}
	return min(in.consumed+window, in.arrived+ahead), min(window, ahead)
}

// grantDue reports whether the limit has moved far enough to be worth a frame.
func (in *inbound) grantDue() bool {
	limit, span := in.wanted()
	// The last step of the opening may be a small one.
	return limit >= in.limit+span/4 || limit > in.limit && in.arrived == in.limit && in.limit < in.window
}

func (s *Stream) dataArrived(size int) error {
	in := &s.in
	if uint64(size) > in.limit-in.arrived {
		return link.Violation("it sent more bytes than its window allows")
	}
	if s.end.peer != peerOpen {
		return link.Violation("it sent bytes after the end of its stream")
	}
	in.arrived += uint64(size)
	if in.discarding {
		in.discard()
	}
	s.Progressed()
	return nil
}

// SetWindow changes how many unread bytes the peer may send.
func (s *Stream) SetWindow(size int) { s.in.window = uint64(min(max(size, MinWindow), MaxWindow)) }

// Granted returns the window of the last Header that was sent.
func (s *Stream) Granted() uint32 { return uint32(s.in.limit) }

// ArrivedOffset returns how many bytes have arrived in all.
func (s *Stream) ArrivedOffset() uint64 { return s.in.arrived }

// Unread returns how many bytes have arrived and not been consumed.
func (s *Stream) Unread() int { return int(s.in.arrived - s.in.consumed) }

// CopyOut keeps the oldest bytes of the link's receives on the heap.
func (s *Stream) CopyOut(b []byte) {
	s.in.heap.write(b)
	s.in.copiedOut += uint64(len(b))
}

// Peek returns the first of the bytes that were copied out, if any are unread.
func (s *Stream) Peek() []byte { return s.in.heap.peek() }

// Consume notes that the application has read n bytes. It reports whether they were
// those of Peek, and not the link's.
func (s *Stream) Consume(n int) (own bool) {
	s.in.consumed += uint64(n)
	if s.in.heap.size == 0 {
		return false
	}
	s.in.heap.skip(n)
	return true
}

// Discard drops all unread bytes, now and from now on. The caller drops the link's.
func (s *Stream) Discard() {
	s.in.discarding = true
	s.in.heap.reset()
	s.in.discard()
}

// Discarding reports whether Discard has been called.
func (s *Stream) Discarding() bool { return s.in.discarding }

func (in *inbound) discard() {
	in.discarded += in.arrived - in.consumed
	in.consumed = in.arrived
}
