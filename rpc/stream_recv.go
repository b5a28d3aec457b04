package rpc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"math"

	"github.com/sluice-rdma/sluice/internal/vector"
)

// chargeStep is the unit in which a stream's unread messages count against the server's memory.
const chargeStep = 2 << 10

func (st *Stream) messageArrived(f frame) error {
	s := st.s
	var m message
	err := m.parseInStream(f, s.cfg.MaxHeaderSize)
	if err != nil {
		return err
	}
	in := incoming{size: m.size}
	var refusal *Error
	if len(m.header) > 0 {
		in.header = bytes.Clone(m.header)
	}
	if f.flags&flagDeferred != 0 {
		in.source = m.word | messageSource
	} else {
		in.body, refusal, err = s.copyInline(&m, f.flags)
	}
	if err != nil {
		return err
	}
	if refusal == nil {
		refusal, err = st.enqueue(in)
	}
	if refusal != nil {
		st.abort(refusal)
	}
	return err
}

// enqueue returns what ends the stream, or else what ends the connection, if anything does.
func (st *Stream) enqueue(in incoming) (*Error, error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	cost := costOfMessage(len(in.header), in.size)
	switch {
	case st.inEnd != nil:
		return nil, nil
	case st.unread+st.owed+cost > streamWindow:
		return nil, violation("it sent more messages than a stream's window allows")
	case st.server != nil && in.size > st.s.cfg.MaxBodySize:
		return errorf(ResourceExhausted, "a message is %d bytes, and the server's MaxBodySize is %d", in.size, st.s.cfg.MaxBodySize), nil
	case st.server != nil && st.unread+cost > st.charged && !st.charge(st.unread+cost):
		return errNoMemory, nil
	}
	st.unread += cost
	st.queue.Push(in)
	if st.waiting {
		st.waiting, st.s.woke = false, true
		st.readable.Signal()
	}
	return nil, nil
}

// charge and uncharge need mu.
func (st *Stream) charge(total int) bool {
	more := (total - st.charged + chargeStep - 1) / chargeStep * chargeStep
	st.s.mu.Lock()
	defer st.s.mu.Unlock()
	ok := st.server.arrivals.take(int64(more))
	if ok {
		st.charged += more
	}
	return ok
}

func (st *Stream) uncharge() {
	spare := (st.charged - st.unread) / chargeStep * chargeStep
	if spare > 0 {
		st.s.mu.Lock()
		defer st.s.mu.Unlock()
		st.server.arrivals.give(int64(spare))
		st.charged -= spare
	}
}

// Recv returns the next message, which the caller may keep. After the last one it returns
// io.EOF if the stream ended in order, which at a client means that the handler returned nil.
// Any other end is an [*Error], unless an interceptor made it.
func (st *Stream) Recv() ([]byte, error) {
	st.receiving.Lock()
	defer st.receiving.Unlock()
	st.mu.Lock()
	in, ok := st.await()
	if !ok {
		return nil, st.ending()
	}
	if in.size > min(st.s.cfg.MaxBodySize, math.MaxInt) {
		st.mu.Unlock()
		return nil, st.failed(errorf(ResourceExhausted, "a message is %d bytes, and this end's MaxBodySize is %d", in.size, st.s.cfg.MaxBodySize))
	}
	if in.source == 0 {
		st.pop()
		return in.body, nil
	}
	st.mu.Unlock()
	body, err := st.pullPlain(in)
	if err := st.pulled(err); err != nil {
		return nil, err
	}
	return body, nil
}

// pullPlain counts the message at a server until it is the handler's.
func (st *Stream) pullPlain(in incoming) ([]byte, *Error) {
	if st.server != nil {
		l := &loan{share: st.s.share}
		defer l.end()
		if err := l.await(st.pulls, in.size); err != nil {
			return nil, err
		}
	}
	return st.remote(in).fetchAll(st.pulls)
}

func (st *Stream) remote(in incoming) *remoteBody {
	return &remoteBody{s: st.s, id: in.source, size: in.size}
}

// RecvBuffers is like [Stream.Recv], but the message's body lands in the buffers of into, as in
// [Client.CallBuffers]. If they are too small, it fails with [ResourceExhausted] and returns the
// header and the size, and the message stays for the next call.
func (st *Stream) RecvBuffers(into [][]byte) (Reply, error) {
	st.receiving.Lock()
	defer st.receiving.Unlock()
	st.mu.Lock()
	in, ok := st.await()
	if !ok {
		return Reply{}, st.ending()
	}
	got, room := Reply{in.header, in.size}, vector.Size(into)
	switch {
	case in.size > room:
		st.mu.Unlock()
		return got, errorf(ResourceExhausted, "the message is %d bytes, and the buffers for it hold %d", in.size, room)
	case in.source == 0:
		if err := vector.Scatter(into, in.body); err != nil {
			st.mu.Unlock()
			return Reply{}, st.failed(errFault)
		}
		st.pop()
		return got, nil
	}
	st.mu.Unlock()
	if err := st.pulled(st.remote(in).fetch(st.pulls, 0, into, in.size)); err != nil {
		return Reply{}, err
	}
	return got, nil
}

// await returns the oldest message, and leaves it in the queue. It needs mu, and unlocks it
// if there will be none.
func (st *Stream) await() (incoming, bool) {
	for st.queue.Len() == 0 {
		if st.inEnd != nil {
			st.mu.Unlock()
			return incoming{}, false
		}
		st.waiting = true
		st.readable.Wait()
	}
	return st.queue.Oldest(), true
}

// pop takes the oldest message out, and unlocks mu.
func (st *Stream) pop() {
	in := st.queue.Pop()
	cost := costOfMessage(len(in.header), in.size)
	st.unread, st.owed = st.unread-cost, st.owed+cost
	credit := 0
	if st.owed >= streamWindow/4 {
		credit, st.owed = st.owed, 0
	}
	if credit > 0 || st.queue.Len() == 0 {
		st.uncharge()
	}
	st.received.Add(in.size)
	st.unlock()
	if credit > 0 {
		st.s.out.send(kindCredit, 0, st.id, encodeCount(credit))
	}
	// A peer that sends and never reads would grow the queue of answers without bound.
	if (credit > 0 || in.source != 0) && !st.s.out.hasRoom(answerQueueLimit) {
		st.awaitRoom(answerQueueLimit, st.pulls.Done())
	}
}

// pulled follows the pull of the oldest message, which failed if err is not nil.
func (st *Stream) pulled(err *Error) error {
	st.mu.Lock()
	if st.queue.Len() == 0 { // it was aborted meanwhile
		st.mu.Unlock()
		return st.ending()
	}
	if err == nil {
		st.s.out.send(kindTaken, 0, st.id)
		st.pop()
		return nil
	}
	st.mu.Unlock()
	withdrawn, _ := errors.AsType[*Error](context.Cause(st.pulls))
	return st.failed(cmp.Or(withdrawn, err))
}

// failed ends the stream because a message cannot be had.
func (st *Stream) failed(err *Error) error {
	st.abort(err)
	return st.ending()
}

// ending returns what Recv does after the last message.
func (st *Stream) ending() error {
	if st.verdict != nil {
		return cmp.Or(st.verdict(), io.EOF)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return forCaller(st.inEnd)
}
