package rpc

import (
	"context"
	"sync"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/vector"
)

// maxCopied is how many bytes of large messages Send copies, so as to return before the peer has
// taken them. Two ends that both send before they receive would otherwise wait for each other.
// Each copy costs a goroutine, and the peer can add one for each pull, so their number is bounded
// too. That is by stream, since a bound on the connection would let unread streams hold up others.
const (
	maxCopied = 4 << 20
	maxCopies = 16
)

var errSendClosed = errorf(FailedPrecondition, "CloseSend has been called on the stream")

// Send sends a message, which may be empty, and does not use msg after it returns. It waits while
// the peer is 256 KiB of small messages behind, or 16 or 4 MiB of those over 64 KiB. A message
// over 4 MiB, or one for whose copy a server has no memory, waits until the peer has received it.
//
// A message over the peer's MaxBodySize fails with [ResourceExhausted], and the stream goes on.
// After the stream's end, Send returns the error that ended it, or io.EOF if that was the
// handler returning nil.
func (st *Stream) Send(msg []byte) error {
	if size := int64(len(msg)); size > st.s.peer.maxBody {
		return st.tooLarge(size)
	}
	if len(msg) <= chunkSize {
		return st.sendInline(nil, [][]byte{msg})
	}
	return st.sendDeferred(nil, [][]byte{msg}, false)
}

// SendBuffers is like [Stream.Send] for a message with a header, of at most 64 KiB. The peer reads
// a body over 64 KiB in place, as in [Client.CallBuffers], so SendBuffers then waits until the
// peer has received it.
func (st *Stream) SendBuffers(msg Message) error {
	body, maxHeader := msg.Body, min(st.s.peer.maxHeader, maxMessageHeader)
	switch size := vector.Size(body); {
	case len(msg.Header) > maxHeader:
		return errorf(ResourceExhausted, "the message's header is %d bytes, and the peer takes %d", len(msg.Header), maxHeader).unsent()
	case size > st.s.peer.maxBody && st.server == nil: // a client's limit is not for its own buffers
		return st.tooLarge(size)
	case size <= chunkSize:
		return st.sendInline(msg.Header, body)
	}
	return st.sendDeferred(msg.Header, body, true)
}

func (st *Stream) tooLarge(size int64) error {
	return errorf(ResourceExhausted, "the message is %d bytes, and the peer's MaxBodySize is %d", size, st.s.peer.maxBody).unsent()
}

func (st *Stream) sendInline(header []byte, body [][]byte) error {
	s := st.s
	st.sending.Lock()
	defer st.sending.Unlock()
	if err := st.admit(costOfMessage(len(header), vector.Size(body)), 0); err != nil {
		return err
	}
	if !s.out.hasRoom(bulkQueueLimit) {
		if err := st.awaitTurn(); err != nil {
			return err
		}
		defer func() { <-s.bulkTurn }()
	}
	m := message{header: header, size: vector.Size(body)}
	if err := s.sendMessage(kindMessage, 0, st.id, &m, body, false); err != nil {
		return st.faulted()
	}
	st.sent.Add(m.size)
	return nil
}

// faulted ends the stream, since the peer must not take a later message for the next.
func (st *Stream) faulted() error {
	st.abort(errFault)
	return errFault.public()
}

// admit waits until the window has room for cost, and the copies for copied bytes more.
func (st *Stream) admit(cost int, copied int64) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	for st.outEnd == nil && (st.inFlight+cost > streamWindow || st.copied+copied > maxCopied) {
		st.writable.Wait()
	}
	if st.outEnd != nil {
		return forCaller(st.outEnd)
	}
	st.inFlight, st.copied = st.inFlight+cost, st.copied+copied
	return nil
}

// awaitTurn takes bulkTurn and waits for room in the writer. So where the connection is the
// limit, streams take turns with each other and with bodies.
func (st *Stream) awaitTurn() error {
	select {
	case st.s.bulkTurn <- struct{}{}:
	case <-st.loans.Done():
		return st.outputEnd()
	}
	ready := st.awaitRoom(bulkQueueLimit, st.loans.Done())
	if !ready {
		<-st.s.bulkTurn
		return st.outputEnd()
	}
	return nil
}

// awaitRoom is the writer's, and drops a client that has stopped reading its connection.
func (st *Stream) awaitRoom(limit int64, cancel <-chan struct{}) bool {
	if st.server != nil {
		defer st.s.expectReading("its connection").stop()
	}
	return st.s.out.awaitRoom(limit, cancel)
}

// outputEnd is for a Send that the stream's or the session's end has interrupted.
func (st *Stream) outputEnd() error {
	<-st.loans.Done()
	return forCaller(context.Cause(st.loans))
}

func (st *Stream) sendDeferred(header []byte, body [][]byte, inPlace bool) error {
	await, err := st.offer(header, body, inPlace)
	if await != nil {
		return await()
	}
	return err
}

// offer announces a deferred message. If that is body itself and no copy, the result waits until
// nothing touches it any more.
func (st *Stream) offer(header []byte, body [][]byte, inPlace bool) (await func() error, err error) {
	size, copied := vector.Size(body), int64(0)
	if !inPlace && size <= maxCopied {
		copied = max(size, maxCopied/maxCopies)
	}
	st.sending.Lock()
	defer st.sending.Unlock()
	if err := st.admit(costOfMessage(len(header), size), copied); err != nil {
		return nil, err
	}
	if !st.s.out.hasRoom(bulkQueueLimit) {
		if err := st.awaitTurn(); err != nil {
			return nil, err
		}
		defer func() { <-st.s.bulkTurn }()
	}
	server := st.server
	if copied == 0 || server != nil && !server.share.memory.takeCopy(&server.copies, size) {
		st.uncopy(copied)
		return st.lend(header, body, inPlace)
	}
	buf, err := copyOfMessage(body[0])
	free := func() {
		messageCopies.Put(buf)
		if server != nil {
			server.share.memory.giveCopy(&server.copies, size)
		}
		st.uncopy(copied)
	}
	if err != nil {
		free()
		return nil, st.faulted()
	}
	awaitCopy, err := st.lend(header, [][]byte{*buf}, false)
	if err != nil {
		free()
		return nil, err
	}
	go func() {
		defer free()
		_ = awaitCopy() // whose failure the next call reports
	}()
	return nil, nil
}

// messageCopies is on the heap, because a copy can wait for as long as nobody reads, and
// registered memory is scarce.
var messageCopies = sync.Pool{New: func() any { return new([]byte) }}

func copyOfMessage(b []byte) (buf *[]byte, err error) {
	defer fault.Catch(&err, fault.Arm())
	buf = messageCopies.Get().(*[]byte)
	if cap(*buf) < len(b) || cap(*buf) > len(b)+len(b)/4 {
		*buf = nil
	}
	*buf = append((*buf)[:0], b...)
	return buf, nil
}

func (st *Stream) uncopy(n int64) {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.copied -= n
	st.writable.Signal()
}

// lend announces a deferred message. The result waits until nothing touches body any more.
func (st *Stream) lend(header []byte, body [][]byte, inPlace bool) (await func() error, err error) {
	s := st.s
	src := s.newSource(st.loans, body, inPlace)
	st.mu.Lock()
	end, number := st.outEnd, st.taken+st.lent.Len()
	if end == nil {
		st.lent.Push(src)
	}
	st.mu.Unlock()
	if end != nil {
		src.close()
		return nil, forCaller(end)
	}
	id := s.lastMessage.Inc() | messageSource
	if err := s.sendMessage(kindMessage, src.open(id, false), st.id, &message{word: id, size: src.size, header: header}, nil, false); err != nil {
		src.close()
		return nil, st.faulted()
	}
	st.sent.Add(src.size)
	return func() error {
		src.serve()
		src.close()
		st.mu.Lock()
		taken := st.taken-number > 0
		st.mu.Unlock()
		switch {
		case taken:
			return nil
		case src.faulted:
			return errFault.public()
		}
		return st.outputEnd()
	}, nil
}

// CloseSend ends this end's messages. At a client, the handler's Recv returns io.EOF after the
// last of them. A handler need not call it, since the client learns of the end when it returns.
// A second call does nothing.
func (st *Stream) CloseSend() error {
	st.sending.Lock()
	defer st.sending.Unlock()
	st.mu.Lock()
	open := st.outEnd == nil
	st.endOutput(errSendClosed)
	st.mu.Unlock()
	if open && st.server == nil {
		st.s.out.send(kindCloseSend, 0, st.id)
	}
	return nil
}

func (st *Stream) creditArrived(f frame) error {
	credit, err := parseCount(f.payload, streamWindow)
	if err != nil {
		return err
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	if credit > st.inFlight {
		return violation("it gave credit for messages that were not sent")
	}
	st.inFlight -= credit
	st.writable.Signal()
	return nil
}

func (st *Stream) takenArrived() error {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.lent.Len() == 0 {
		return violation("it took a message that was not sent")
	}
	st.taken++
	st.lent.Pop().stop()
	st.s.woke = true
	return nil
}
