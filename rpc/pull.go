package rpc

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/remote"
)

// pullers returns how many pieces of one body are in flight. Two let one be prepared while
// another moves, and a card at 400 Gb/s moves one in less time than that takes.
func pullers(p *rc.Path) int {
	if p != nil && p.Memory().Device.Limits().Card() {
		return maxPulls
	}
	return 2
}

// A pull is one piece of a deferred body on its way here.
type pull struct {
	mayRead bool
	changed chan struct{}

	// mu guards the fields below, and is held to write to the memory of rest.
	mu sync.Mutex
	// rest is what neither a chunk nor an offer has covered, and left its size.
	rest    segments
	left    int
	offered []offered
	damaged bool
	closed  bool
}

type offered struct {
	offer
	dst []byte
}

// pullRange fills dst from the body of call id, which is total bytes long. When it
// returns, nothing touches dst any more.
func (s *session) pullRange(ctx context.Context, id uint64, total, offset int64, dst segments) *Error {
	var (
		mu    sync.Mutex // guards rest, offset and first
		rest  = dst.slice(0, dst.size())
		first *Error
		wg    sync.WaitGroup
	)
	var via *rc.Path
	if total > s.cfg.ReadThreshold {
		via = s.readPath()
	}
	work := func() {
		for {
			mu.Lock()
			if first != nil || len(rest) == 0 {
				mu.Unlock()
				return
			}
			piece, at := nextPiece(rest, via != nil), offset
			offset += piece.size()
			rest.skip(int(piece.size()))
			mu.Unlock()
			if err := s.pullPiece(ctx, id, at, piece, via); err != nil {
				mu.Lock()
				if first == nil {
					first = err
				}
				mu.Unlock()
			}
		}
	}
	pieces := max(int64(len(rest)), (rest.size()+pieceSize-1)/pieceSize)
	for range min(pieces, int64(pullers(via))) - 1 {
		wg.Go(work)
	}
	work()
	wg.Wait()
	return first
}

// nextPiece keeps a buffer that is worth a READ in pieces of its own.
func nextPiece(rest segments, useRead bool) segments {
	n := 0
	for i, b := range rest {
		if useRead && len(b) >= minExposure {
			if i == 0 {
				n = len(b)
				if n > pieceSize {
					n -= minExposure // so that its last piece is worth one too
				}
			}
			break
		}
		n += min(len(b), pieceSize)
		if n >= pieceSize {
			break
		}
	}
	return rest.slice(0, int64(min(n, pieceSize)))
}

// pullPiece pulls again, as stream bytes, a piece whose READ lost its path.
func (s *session) pullPiece(ctx context.Context, id uint64, offset int64, dst segments, via *rc.Path) *Error {
	err := s.pullOnce(ctx, id, offset, slices.Clone(dst), via)
	if err == errPullAgain {
		return s.pullOnce(ctx, id, offset, dst, nil)
	}
	return err
}

var errPullAgain = new(Error)

func (s *session) pullOnce(ctx context.Context, id uint64, offset int64, dst segments, via *rc.Path) *Error {
	if ctx.Err() != nil {
		return interrupted(ctx)
	}
	p := &pull{rest: dst, left: int(dst.size()), changed: make(chan struct{}, 1)}
	req, flags := pullRequest{offset: offset, size: p.left}, frameFlags(0)
	if p.mayRead = via != nil && len(dst[0]) >= minExposure; p.mayRead {
		flags = flagMayRead
	}
	s.mu.Lock()
	s.lastTag++
	req.tag, s.pulls[s.lastTag] = s.lastTag, p
	s.mu.Unlock()
	defer s.closePull(req.tag, p)
	defer s.expect("send a body", &s.progress).stop()
	s.out.send(kindPull, flags, id, req.encode())

	// The peer counts the pull as open until it has answered all of it.
	var incomplete *Error
	for {
		p.mu.Lock()
		var next offered
		if len(p.offered) > 0 {
			next, p.offered = p.offered[0], p.offered[1:]
		}
		left, damaged := p.left, p.damaged
		p.mu.Unlock()
		switch {
		case next.dst != nil:
			if err := s.readOffer(via, next); err == errPullAgain {
				incomplete = err
			} else if err != nil {
				return err
			}
			continue
		case damaged:
			return errChecksum
		case left == 0:
			return incomplete
		}
		select {
		case <-p.changed:
		case <-ctx.Done():
			return interrupted(ctx)
		case <-s.failed:
			return s.err
		}
	}
}

// readOffer READs an offered range and releases it. It takes no context, because a
// posted READ cannot be cancelled; StallTimeout bounds it instead.
func (s *session) readOffer(via *rc.Path, o offered) *Error {
	bound := s.expect("serve a READ", nil)
	err := rc.ErrLost
	if o.epoch == via.Epoch() {
		err = via.Move(context.Background(), rc.Read, []rc.Piece{{Local: o.dst, Addr: o.addr, Key: o.key}})
	}
	bound.stop()
	if err != nil && !errors.Is(err, remote.ErrStillInUse) {
		s.stats.fallbacks.Add(1)
		s.out.send(kindRelease, 0, o.id)
		return errPullAgain
	}
	if err != nil {
		s.abort(err)
		return s.err
	}
	s.stats.receivedByRead.Add(uint64(o.size))
	s.progress.Add(1)
	s.out.send(kindRelease, flagRead, o.id)
	if s.codec.checksum && s.codec.sum(o.dst) != o.sum {
		return errChecksum
	}
	return nil
}

func (s *session) closePull(tag uint64, p *pull) {
	s.mu.Lock()
	delete(s.pulls, tag)
	s.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, o := range p.offered {
		s.out.send(kindRelease, 0, o.id)
	}
}

// lockPull returns the pull with its lock held, or nil if it has been given up.
func (s *session) lockPull(tag uint64) *pull {
	s.mu.Lock()
	p := s.pulls[tag]
	s.mu.Unlock()
	if p == nil {
		return nil
	}
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return nil
	}
	return p
}

func (p *pull) advance(n int) {
	p.rest.skip(n)
	p.left -= n
	if p.left == 0 || p.damaged || len(p.offered) > 0 {
		select {
		case p.changed <- struct{}{}:
		default:
		}
	}
}

var errExcess = violation("it sent more of a body than was pulled")

func (s *session) dataArrived(f frame) error {
	c, err := parseData(f)
	if err != nil {
		return err
	}
	p := s.lockPull(f.id)
	if p == nil {
		return nil
	}
	defer p.mu.Unlock()
	if c.size > p.left {
		return errExcess
	}
	intact, err := s.codec.decodeInto(p.rest, c)
	if err != nil {
		return err
	}
	s.stats.receivedByStream.Add(uint64(c.size))
	s.progress.Add(1)
	p.damaged = p.damaged || !intact
	p.advance(c.size)
	return nil
}

func (s *session) offerArrived(f frame) error {
	o, err := parseOffer(f.payload)
	if err != nil {
		return err
	}
	p := s.lockPull(f.id)
	if p == nil {
		return s.out.release(o.id)
	}
	defer p.mu.Unlock()
	if !p.mayRead || o.size > p.left {
		return errExcess
	}
	if len(p.offered) == maxExposures {
		return violation("it has more than %d offers open", maxExposures)
	}
	p.offered = append(p.offered, offered{o, p.rest[0][:o.size]})
	p.advance(o.size)
	return nil
}
