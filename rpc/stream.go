package rpc

import (
	"cmp"
	"context"
	"io"
	"sync"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fifo"
)

const (
	// streamWindow is how much a sender may be ahead of Recv. A message counts messageCost, its
	// header, and its body unless that is deferred. Credits come back in quarters, and the largest
	// message fits in the rest.
	streamWindow     = 256 << 10
	messageCost      = 64
	maxMessageHeader = 64 << 10
)

func costOfMessage(header int, body int64) int { return messageCost + int(costOf(header, body)) }

// A Stream carries messages in both directions, in order, beside the calls and the other streams
// of its connection. Each direction has its own flow control, so a stream that nobody reads holds
// up only its own sender. It is safe for concurrent use.
//
// A client's stream holds its place on the server until its context ends, or until Recv has
// returned an error. A handler's ends when the handler returns.
type Stream struct {
	s  *session
	id uint64
	// sent and received are the call's two sizes.
	sent, received *atomic.Int64
	// server and stopHandler are nil at the client, and over at the server.
	server      *serverSession
	stopHandler func()
	// over is called once, when Recv has nothing more to return than how the stream ended.
	over func()
	// verdict, if set, waits for what the client's interceptors make of that end.
	verdict func() error

	// pulls ends when the peer's deferred messages can no longer be had, and loans when the
	// peer will take no more of this end's. Each cause is an *Error, or for loans io.EOF. That
	// of pulls is never the handler's, which would hide that messages are lost.
	pulls, loans       context.Context
	endPulls, endLoans context.CancelCauseFunc

	// sending and receiving let one call at a time use each direction.
	sending, receiving sync.Mutex

	// mu guards the fields below. It comes before the session's.
	mu                 sync.Mutex
	readable, writable sync.Cond
	// waiting says that a Recv waits for readable.
	waiting bool

	queue inbox
	// unread is the cost of the queue, owed that of the messages taken since the last credit,
	// and charged how much of the server's memory stands for them.
	unread, owed, charged int
	// inEnd follows the last message of the queue.
	inEnd error

	// inFlight is the cost of the messages sent that have had no credit.
	inFlight int
	// lent holds the deferred messages that the peer has not taken, and taken counts the others.
	// copied is what those that are copies count against maxCopied.
	lent   fifo.Queue[*source]
	taken  int
	copied int64
	outEnd error

	// failure is what abort was first given.
	failure *Error
}

func newStream(s *session, id uint64, sent, received *atomic.Int64) *Stream {
	st := &Stream{s: s, id: id, sent: sent, received: received}
	st.readable.L, st.writable.L = &st.mu, &st.mu
	st.pulls, st.endPulls = context.WithCancelCause(context.Background())
	st.loans, st.endLoans = context.WithCancelCause(context.Background())
	return st
}

// abort ends both directions at once, and drops the messages that wait.
func (st *Stream) abort(err *Error) {
	st.mu.Lock()
	st.failure = cmp.Or(st.failure, err)
	st.dropInput(err)
	st.endOutput(err)
	// The reply may be a long way off, and a pull that gets no answer costs the connection.
	if st.server != nil && st.lent.Len() > 0 && st.loans.Err() == nil && err != errHandlerReturned {
		st.s.sendStatus(kindCloseSend, 0, st.id, statusMessage(err, st.s.peer.maxHeader))
	}
	st.endLoans(err)
	st.unlock()
	if st.server != nil {
		st.stopHandler()
	}
}

// lose ends a stream whose peer is gone. The messages that have come whole can still be read.
func (st *Stream) lose(err error) {
	st.mu.Lock()
	st.endInput(err)
	st.endOutput(err)
	st.endPulls(err)
	st.endLoans(err)
	st.unlock()
}

// These three need mu.

func (st *Stream) endInput(err error) {
	if st.inEnd == nil {
		st.inEnd = err
		st.readable.Signal()
	}
}

func (st *Stream) dropInput(err *Error) {
	if st.queue.Len() > 0 { // or an orderly end would hide the loss
		st.inEnd = err
	}
	st.endInput(err)
	st.queue, st.unread = inbox{}, 0
	st.uncharge()
	st.endPulls(err)
}

func (st *Stream) endOutput(err error) {
	if st.outEnd == nil {
		st.outEnd = err
		st.writable.Signal()
	}
}

// unlock is for after any change that may leave the stream over.
func (st *Stream) unlock() {
	var over func()
	if st.inEnd != nil && st.queue.Len() == 0 {
		over, st.over = st.over, nil
	}
	st.mu.Unlock()
	if over != nil {
		over()
	}
}

// forCaller returns an end of the stream as an error that the caller may change.
func forCaller(end error) error {
	if e, ok := end.(*Error); ok { //nolint:errorlint // it is that, or io.EOF
		return e.public()
	}
	return io.EOF
}

var errWithdrawn = errorf(Aborted, "the stream ended at the server before a large message was received")

// streamFrameArrived handles the frames of streams. Those of one that has ended are ignored.
func (s *session) streamFrameArrived(f frame) error {
	st := s.lastStream
	if st == nil || st.id != f.id {
		s.mu.Lock()
		st = s.streams[f.id]
		s.mu.Unlock()
		s.lastStream = st
	}
	switch {
	case st == nil:
		return nil
	case f.kind == kindMessage:
		return st.messageArrived(f)
	case f.kind == kindCredit:
		return st.creditArrived(f)
	case f.kind == kindTaken:
		return st.takenArrived()
	case st.server == nil:
		var m message
		if err := m.parse(f, s.cfg.MaxHeaderSize); err != nil {
			return err
		}
		st.endPulls(cmp.Or(statusOf(&m, 0), errWithdrawn))
	default:
		st.mu.Lock()
		st.endInput(io.EOF)
		st.unlock()
	}
	return nil
}
