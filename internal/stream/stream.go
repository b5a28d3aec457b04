// Package stream is a byte stream with TCP's behaviour on one queue pair: the
// byte window, deadlines, closing and liveness. Package conn wraps its errors.
package stream

import (
	"net"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// The signals of a stream. docs/protocol.md says what each means.
const (
	flagPing = rcqp.FirstUserFlag << iota
	flagPong
	flagFin
	flagClose
	flagUnread
	flagCloseAck
)

// Config holds a stream's settings, with the defaults filled in.
type Config struct {
	Window int
	// Liveness is how long the peer may be silent. Negative turns it off.
	Liveness     time.Duration
	CloseTimeout time.Duration
	// Lost, if set, is told why a connection ended other than by a Close. It is
	// called on a goroutine of its own.
	Lost func(error)
}

// A Stream is safe for concurrent use. Its QP's lock guards every field.
type Stream struct {
	q   *rcqp.QP
	cfg Config
	// turn is signalled when a Read or a Write ends, for the next in line.
	turn sync.Cond

	in   inbound
	out  outbound
	end  ending
	live liveness
	// due holds the signals for the next frame.
	due rcqp.Flags
}

// A side is what reading and writing have in common.
type side struct {
	// busy says that a call is under way. Others wait for their turn, so that
	// writes do not interleave.
	busy     bool
	queued   int
	waiter   rcqp.Waiter
	deadline deadline
}

// New starts a stream on link, whose handshake offered FirstWindow(cfg.Window).
func New(link *cm.Link, cfg Config) *Stream {
	s := &Stream{q: link.QP, cfg: cfg}
	s.turn.L = s.q
	s.in.window, s.in.limit = uint64(cfg.Window), uint64(FirstWindow(cfg.Window))
	s.out.limit = uint64(link.Window)
	s.end.linger, s.live.timeout = cfg.CloseTimeout, DefaultLiveness
	s.q.Lock()
	defer s.q.Unlock()
	s.q.Start((*user)(s), link.Peer, link.Dialer)
	s.watchPeer(cfg.Liveness > 0, cfg.Liveness)
	return s
}

// QP returns the queue pair, for READs.
func (s *Stream) QP() *rcqp.QP { return s.q }

func (s *Stream) enter(d *side) {
	s.q.Lock()
	for d.busy {
		d.queued++
		s.turn.Wait()
		d.queued--
	}
	d.busy = true
}

func (s *Stream) leave(d *side) {
	if d.busy = false; d.queued > 0 {
		s.turn.Broadcast()
	}
	s.q.Unlock()
}

// locked runs f under the lock, unless the stream is closed.
func (s *Stream) locked(f func()) error {
	s.q.Lock()
	defer s.q.Unlock()
	if s.end.closed {
		return net.ErrClosed
	}
	f()
	return nil
}

// CheckOpen fails after Close.
func (s *Stream) CheckOpen() error { return s.locked(func() {}) }

// Counters count what a stream and its QP have done.
type Counters struct {
	rcqp.Counters
	BytesRead, BytesWritten uint64
	// These bytes were copied once more: to wait for a slow reader, or for a frame.
	BytesSpilled, BytesStaged uint64
	// WindowStalls counts the Writes that waited for the peer's application.
	WindowStalls uint64
}

// Counters returns the counts so far.
func (s *Stream) Counters() Counters {
	s.q.Lock()
	defer s.q.Unlock()
	return Counters{s.q.Counters(), s.in.consumed - s.in.discarded, s.out.accepted, s.in.spilled, s.out.stagedBytes, s.out.stalls}
}

// user is the Stream as its QP sees it.
type user Stream

func (u *user) Arrived(flags rcqp.Flags, window uint32, size int) error {
	s := (*Stream)(u)
	if err := s.windowGranted(window); err != nil {
		return err
	}
	if size > 0 {
		if err := s.dataArrived(size); err != nil {
			return err
		}
	} else if err := s.live.countEmpty(); err != nil {
		return err
	}
	if flags&flagPing != 0 {
		s.due |= flagPong
	}
	if flags&(flagFin|flagClose|flagCloseAck) != 0 {
		return s.endArrived(flags)
	}
	return nil
}

// Window grants nothing in a whisper, which a waiting writer would not see.
func (u *user) Window(whisper bool) uint32 {
	if whisper {
		return uint32(u.in.limit)
	}
	return u.in.grant()
}

func (u *user) Pump() (backlog bool) {
	s := (*Stream)(u)
	if s.in.discard {
		s.discardInput()
	}
	if len(s.out.staged)+len(s.out.pending) > 0 {
		s.sendData()
	}
	if len(s.out.staged) == 0 {
		s.due, s.end.due = s.due|s.end.due, 0
	}
	if s.due != 0 || s.in.grantDue() {
		s.send(nil)
	}
	return len(s.out.staged) > 0 || s.due != 0
}

// send sends one frame, with the signals that are due.
func (s *Stream) send(payload []byte) (int, bool) {
	n, ok := s.q.Send(s.due, payload)
	if ok {
		s.due = 0
	}
	return n, ok
}

func (u *user) Spill(force bool) {
	if force || !u.in.busy {
		(*Stream)(u).spill()
	}
}

func (u *user) Failed(err error) {
	s := (*Stream)(u)
	// A frame that broke the protocol was counted, and not kept.
	s.in.arrived = s.in.consumed + uint64(s.in.backlog.size)
	s.dropStaged()
	s.inputEnded()
	s.wakeAll()
	if s.cfg.Lost != nil && !s.end.closed && !s.end.peerClosed {
		go s.cfg.Lost(err)
	}
}

func (s *Stream) wakeAll() {
	s.q.Wake(&s.in.waiter)
	s.q.Wake(&s.out.waiter)
	s.q.Wake(&s.end.waiter)
}
