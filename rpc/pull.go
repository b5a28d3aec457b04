package rpc

import (
	"context"
	"errors"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/vector"
)

// A pull is a range of a large body on its way into memory.
type pull struct {
	s           *session
	source, tag uint64
	// via is nil unless the range may come by READ.
	via *rc.Path
	// claimed exists if the peer pushes the body. It is closed with the target, or with the pull.
	claimed chan struct{}
	changed chan struct{}

	// mu guards the fields below.
	mu sync.Mutex
	// The target has size bytes. Whole frames have covered some, and landed counts those that the
	// stream has brought. rest is still to be filled.
	size, covered, landed int64
	rest                  [][]byte
	offered               []offered
	err                   *Error
	// filling says that the reader is writing to rest, without the lock.
	filling, closed bool
	// late says that a push has waited too long for its target.
	late bool
}

// pullOf returns a closed one, whose bytes are dropped, for a pull that has been given up.
func (s *session) pullOf(tag uint64) *pull {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pulls[tag]; p != nil {
		return p
	}
	return &pull{s: s, closed: true}
}

// pull fills dst, which has no empty slice, from the body of source. What a READ has failed to
// bring is pulled again through the stream. When it returns, nothing touches dst any more.
func (s *session) pull(ctx context.Context, source uint64, offset int64, dst [][]byte, via *rc.Path) *Error {
	if ctx.Err() != nil {
		return interrupted(ctx)
	}
	size := vector.Size(dst)
	p := &pull{s: s, source: source, via: via, changed: make(chan struct{}, 1), size: size, rest: vector.Range(dst, 0, size)}
	s.mu.Lock()
	s.lastTag++
	p.tag, s.pulls[s.lastTag] = s.lastTag, p
	s.mu.Unlock()
	req := pullRequest{p.tag, offset, size, via != nil}
	s.out.send(kindPull, req.flags(), source, req.encode())
	good, err := p.await(ctx)
	p.close(size)
	if err == errPullAgain {
		return s.pull(ctx, source, offset+good, vector.Range(dst, good, size-good), nil)
	}
	return err
}

// await waits until the target is full. With errPullAgain it returns how much of that is.
func (p *pull) await(ctx context.Context) (good int64, err *Error) {
	s := p.s
	defer s.expect("send a body", s.progress.Load).stop()
	for failed := false; ; {
		p.mu.Lock()
		// The peer prepares the next offers while these are read.
		offers := p.offered[:min(len(p.offered), maxExposures/2)]
		p.offered = p.offered[len(offers):]
		full, err := p.covered >= p.size, p.err
		p.mu.Unlock()
		switch {
		case len(offers) > 0:
			if err := s.read(ctx, p.via, offers); err != nil {
				return offers[0].at, err
			}
			continue
		case err != nil || full:
			return 0, err
		case failed:
			return 0, s.err
		}
		select {
		case <-p.changed:
		case <-ctx.Done():
			return 0, interrupted(ctx)
		case <-s.failed:
			failed = true // the last bytes may have come just before
		}
	}
}

// close returns when nothing touches the target. If the peer has not sent all that it meant to,
// it is told to stop.
func (p *pull) close(meant int64) {
	s := p.s
	s.mu.Lock()
	if s.pulls[p.tag] == p {
		delete(s.pulls, p.tag)
	}
	s.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return
	}
	p.closed = true
	if p.claimed != nil && p.size == 0 {
		close(p.claimed)
	}
	// Under the lock, so that it cannot follow the body's next pull.
	if p.covered < meant {
		s.out.send(kindPull, 0, p.source, pullRequest{}.encode())
	}
	for _, o := range p.offered {
		s.out.send(kindRelease, 0, o.id)
	}
	for p.filling {
		_ = s.direct.SetReadDeadline(vector.LongAgo) // which fails only once the read does
		p.mu.Unlock()
		<-p.changed
		p.mu.Lock()
	}
	p.rest, p.offered = nil, nil
}

// wake needs mu and the reader role.
func (p *pull) wake() {
	p.s.woke = true
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

var errExcess = violation("it sent more of a body than was pulled")

// pullFor returns the pull that the next n bytes are for, once that has a target or is closed.
func (s *session) pullFor(tag uint64, n int) (*pull, error) {
	p := s.pullOf(tag)
	if p.claimed != nil {
		p.awaitClaim()
		return p, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed && int64(n) > p.size-p.covered {
		return nil, errExcess
	}
	return p, nil
}

// target returns nothing if the bytes are dropped. It needs mu.
func (p *pull) target() [][]byte {
	if p.closed || p.err != nil {
		return nil
	}
	return p.rest
}

// filled follows n bytes for the target, which may not have had room for all. It needs mu.
func (p *pull) filled(n int, failure *Error) {
	if p.err == nil {
		p.err = failure
	}
	if n := min(int64(n), p.size-p.landed); n > 0 && p.target() != nil {
		p.rest, p.landed = vector.Skip(p.rest, int(n)), p.landed+n
		p.s.stats.receivedByStream.Add(uint64(n))
		p.s.progress.Inc()
	}
}

// endFrame follows one of n bytes. It needs mu.
func (p *pull) endFrame(n int) {
	p.covered += int64(n)
	if !p.closed && (p.covered >= p.size || p.err != nil) {
		p.wake()
	}
}

func (s *session) dataArrived(f frame) error {
	c, err := parseData(f)
	if err != nil {
		return err
	}
	p, err := s.pullFor(f.id, c.size)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	failure := errPeerFault
	if f.flags&flagFault == 0 {
		failure, err = s.codec.decodeInto(p.target(), c)
	}
	if err == nil {
		p.filled(c.size, failure)
		p.endFrame(c.size)
	}
	return err
}

// bytesArrived reads the bytes that follow the frame, and the mark after them. It may block.
func (s *session) bytesArrived(f frame) error {
	size, err := parseCount(f.payload, maxBytes)
	if err != nil {
		return err
	}
	s.out.flush() // what was held for the end of the buffered frames must not wait for these bytes
	p, err := s.pullFor(f.id, size)
	for left := size; err == nil && (left > 0 || len(s.in.buffered()) == 0); {
		var n int
		n, err = p.receive(left)
		left -= n
	}
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.in.take(1)[0] != intactMark {
		p.filled(0, errPeerFault)
	}
	p.endFrame(size)
	return nil
}

// receive takes up to left bytes from the reader's buffer, or else reads once: straight into the
// target if the connection can be interrupted.
func (p *pull) receive(left int) (int, error) {
	s, in := p.s, &p.s.in
	p.mu.Lock()
	if b := in.take(left); len(b) > 0 {
		defer p.mu.Unlock()
		p.filled(len(b), faultOf(vector.Scatter(p.target(), b)))
		return len(b), nil
	}
	in.parts = vector.Take(in.parts[:0], p.target(), left)
	direct := s.direct != nil && len(in.parts) > 0
	p.filling = direct
	p.mu.Unlock()
	if !direct {
		in.need = left
		_, err := in.fill(s.conn.Read)
		return 0, err
	}

	n, err := in.readParts(s.direct, left)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.filling = false
	switch {
	case p.closed:
		p.wake()
		return n, s.direct.SetReadDeadline(time.Time{}) // any other error comes again
	case errors.Is(err, syscall.EFAULT):
		p.filled(n, errFault)
		return n, nil
	}
	p.filled(n, nil)
	return n, err
}
