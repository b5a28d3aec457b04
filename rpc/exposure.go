package rpc

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/vector"
)

const (
	// minInPlace is the size from which a buffer is worth a key of its own. Smaller ones are
	// gathered in a copy, because one key for them all would cover the gaps too.
	minInPlace = 128 << 10
	// seizeAfter is how long a peer has to release the memory of a call that has ended.
	seizeAfter = 250 * time.Millisecond
)

var errHeldOn = errors.New("the peer did not release a body that was exposed to it")

// offer lets the peer READ the start of rest, and returns how much. It returns zero if that cannot
// be, and drops the cause, because the stream is the remedy for all.
func (src *source) offer(tag uint64, rest [][]byte) int {
	s := src.s
	if src.revoked == nil {
		src.revoked = make(chan struct{}, maxExposures)
	}
	p := s.readPath()
	if src.exposures >= mostExposures(p) && !src.awaitRevoked(src.ctx.Done()) {
		return 0
	}
	// This cannot deadlock, because the peer had its target ready before it pulled.
	select {
	case s.exposing <- struct{}{}:
	case <-src.ctx.Done():
		return 0
	}
	e, o, err := src.expose(p, rest)
	// Streaming would take large buffers from the same budget, and so crowd out later READs too.
	for errors.Is(err, remote.ErrExhausted) && src.awaitRevoked(src.ctx.Done()) {
		e, o, err = src.expose(p, rest)
	}
	if err != nil {
		<-s.exposing
		if src.ctx.Err() == nil {
			s.stats.fallbacks.Inc()
		}
		return 0
	}
	l := &lease{size: o.size, released: make(chan struct{})}
	s.mu.Lock()
	s.lastTag++
	o.id, s.leases[s.lastTag] = s.lastTag, l
	s.mu.Unlock()
	src.exposures++
	go src.lend(p, e, l)
	s.out.send(kindExpose, 0, tag, o.encode())
	return o.size
}

// mostExposures keeps one body to a quarter of the pool. Under a small limit on locked memory, it
// would otherwise leave none for the READs of a body that comes the other way.
func mostExposures(p *rc.Path) int {
	if p == nil {
		return maxExposures
	}
	m := p.Memory()
	return int(min(max(m.Pool.Limit(m.Device)/(4*pieceSize), 1), maxExposures))
}

// awaitRevoked waits for the end of an exposure. It reports false if there is none, or cancel comes first.
func (src *source) awaitRevoked(cancel <-chan struct{}) bool {
	if src.exposures == 0 {
		return false
	}
	select {
	case <-src.revoked:
		src.exposures--
		return true
	case <-cancel:
		return false
	}
}

func (src *source) expose(p *rc.Path, rest [][]byte) (*rc.Exposure, offer, error) {
	if p == nil {
		return nil, offer{}, rc.ErrLost
	}
	memory, err := src.register(p.Memory(), rest)
	if err != nil {
		return nil, offer{}, err
	}
	sum, err := src.s.codec.sumOf(memory.Bytes)
	if err != nil {
		memory.Release()
		return nil, offer{}, err
	}
	e, err := p.Expose(src.ctx, memory, false)
	if err != nil {
		return nil, offer{}, fmt.Errorf("exposing a body: %w", err)
	}
	return e, offer{addr: e.Addr, key: e.Key, size: len(memory.Bytes), sum: sum, epoch: p.Epoch()}, nil
}

// register returns the start of rest, or a copy of that, in memory that the peer can be let to read.
func (src *source) register(m remote.Memory, rest [][]byte) (remote.Registration, error) {
	size := min(len(rest[0]), pieceSize)
	if src.inPlace && size >= minInPlace {
		if r, ok := m.RegisteredSource(rest[0][:size]); ok {
			return r, nil
		}
		if !m.PrefersStandIn() {
			r, err := m.Source(rest[0][:size], false, src.s.cfg.TrustPeers)
			if !errors.Is(err, syscall.EFAULT) { // which it is for read-only memory
				return r, err
			}
		}
	}
	for _, b := range rest[1:] {
		if size == pieceSize || src.inPlace && len(b) >= minInPlace {
			break
		}
		size += min(len(b), pieceSize-size)
	}
	r, err := m.StandInSource(size)
	if err == nil {
		err = fault.Gather(r.Bytes, rest)
	}
	if err != nil {
		r.Release()
	}
	return r, err
}

// A lease is an exposure that the peer has not released.
type lease struct {
	size     int
	released chan struct{}
}

// lend revokes e once the peer has released it. If that takes too long, the path has to go, since
// nothing else stops a READ. The connection then goes on over TCP.
func (src *source) lend(p *rc.Path, e *rc.Exposure, l *lease) {
	s := src.s
	patience, giveUp := context.WithTimeout(s.life, s.cfg.StallTimeout)
	defer giveUp()
	if src.inPlace {
		defer context.AfterFunc(src.owner, func() { time.AfterFunc(seizeAfter, giveUp) })()
	}
	defer context.AfterFunc(patience, func() { p.Fail(errHeldOn) })() // revoking can wait for the fabric too
	// Either quarantines the bytes if it fails.
	select {
	case <-l.released:
		_ = e.Revoke()
	case <-patience.Done():
		_ = e.Seize(errHeldOn)
	}
	<-s.exposing
	src.revoked <- struct{}{}
}

func (s *session) releaseArrived(f frame) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.leases[f.id]
	if l == nil {
		return violation("it released something that was not exposed")
	}
	delete(s.leases, f.id)
	if f.flags&flagRead != 0 {
		s.stats.sentByRead.Add(uint64(l.size))
	}
	s.progress.Inc()
	close(l.released)
	return nil
}

// An offered is an offer at the receiver, with its place in the pull and in memory.
type offered struct {
	offer
	at  int64
	dst [][]byte
}

func (s *session) offerArrived(f frame) error {
	o, err := parseOffer(f.payload)
	if err != nil {
		return err
	}
	p := s.pullOf(f.id)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		return s.out.release(o.id)
	case p.via == nil || int64(o.size) > p.size-p.covered:
		return errExcess
	case len(p.offered) == maxOffers:
		return errManyOffers
	}
	p.offered = append(p.offered, offered{o, p.covered, vector.Range(p.rest, 0, int64(o.size))})
	p.rest, p.covered = vector.Skip(p.rest, o.size), p.covered+int64(o.size)
	p.wake()
	return nil
}

var errPullAgain = new(Error)

// read READs the offers in one batch, and releases them.
func (s *session) read(ctx context.Context, via *rc.Path, offers []offered) *Error {
	var pieces []rc.Piece
	var err error
	for _, o := range offers {
		if o.epoch != via.Epoch() {
			err = rc.ErrLost
		}
		for _, b := range o.dst {
			pieces = append(pieces, rc.Piece{Local: b, Addr: o.addr, Key: o.key})
			o.addr += uint64(len(b))
		}
	}
	if err == nil {
		err = via.Move(ctx, rc.Read, pieces)
	}
	var flags frameFlags
	if err == nil {
		flags = flagRead
	}
	for _, o := range offers {
		s.out.add(kindRelease, flags, o.id)
	}
	s.out.flush()
	switch {
	case err == nil:
		return s.countRead(offers)
	case errors.Is(err, remote.ErrStillInUse):
		s.abort(err)
		return unavailable(err)
	case ctx.Err() != nil:
		return interrupted(ctx)
	}
	s.stats.fallbacks.Inc()
	return errPullAgain
}

func (s *session) countRead(offers []offered) *Error {
	s.progress.Inc()
	for _, o := range offers {
		s.stats.receivedByRead.Add(uint64(o.size))
		switch sum, err := s.codec.sumOf(o.dst...); {
		case err != nil:
			return errFault
		case s.codec.checksum && sum != o.sum:
			return errChecksum
		}
	}
	return nil
}
