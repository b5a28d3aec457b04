package rpc

import (
	"context"
	"errors"
	"net"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/remote"
)

// An exposure is one range that the peer may READ until it releases it. It can
// outlive its call.
type exposure struct {
	s     *session
	src   *source
	offer offer
	grant *rc.Exposure
	lease *stallWatch
}

// takeExposure counts one more exposure, and waits for its turn. That cannot deadlock,
// because the peer had its target ready before it pulled.
func (s *session) takeExposure(src *source) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.exposed == maxExposures {
		if !s.awaitFreed(src) {
			return false
		}
	}
	s.exposed++
	return true
}

// awaitFreed drops mu until an exposure has ended. It reports false if the source or the
// session ends first.
func (s *session) awaitFreed(src *source) bool {
	if s.freed == nil {
		s.freed = make(chan struct{})
	}
	freed := s.freed
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-freed:
		return true
	case <-src.closing:
	case <-s.failed:
	}
	return false
}

// giveExposure undoes takeExposure. The caller holds mu.
func (s *session) giveExposure() {
	s.exposed--
	if s.freed != nil {
		close(s.freed)
		s.freed = nil
	}
}

// expose lets the peer READ b. It returns nil, and the caller streams b instead,
// if that would have to wait for memory that others hold.
func (s *session) expose(src *source, b []byte) *exposure {
	taken := s.takeExposure(src)
	if !taken {
		return nil
	}
	e := &exposure{s: s, src: src}
	counted := src.use(func() { src.exposures.Add(1) })
	if counted && e.open(b) {
		return e
	}
	if counted {
		src.exposures.Done()
	}
	s.mu.Lock()
	s.giveExposure()
	s.mu.Unlock()
	return nil
}

// open drops the cause of a failure, because the stream is the remedy for all.
func (e *exposure) open(b []byte) (ok bool) {
	s := e.s
	p := s.readPath()
	if p == nil {
		return false
	}
	memory, err := e.register(p.Memory(), b)
	// Streaming would take large buffers from the same budget, and so crowd out later READs too.
	for errors.Is(err, remote.ErrExhausted) && s.awaitOwnMemory(e.src) {
		memory, err = e.register(p.Memory(), b)
	}
	if err != nil {
		return false
	}
	e.grant, err = p.Expose(context.Background(), memory, false)
	if err != nil {
		return false
	}
	// Binding can wait for the peer, so the source may have closed meanwhile.
	e.src.use(func() {
		e.offer = offer{addr: e.grant.Addr, key: e.grant.Key, size: len(b), sum: s.codec.sum(memory.Bytes), epoch: p.Epoch()}
		ok = s.track(e)
	})
	if !ok {
		_ = e.grant.Revoke() // which quarantines the bytes if it fails
	}
	return ok
}

// awaitOwnMemory waits for the end of an exposure that has been offered, if there is one.
func (s *session) awaitOwnMemory(src *source) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.offered > 0 && s.awaitFreed(src)
}

// register returns b, or a copy of it, in memory that the peer can be let to read.
func (e *exposure) register(m remote.Memory, b []byte) (remote.Registration, error) {
	switch {
	case !e.src.inPlace:
		return e.copyOf(m, b)
	case !m.PrefersStandIn():
		r, err := m.Source(b, false, e.s.cfg.TrustPeers)
		if errors.Is(err, syscall.EFAULT) { // read-only memory
			return e.copyOf(m, b)
		}
		return r, err
	}
	if r, ok := m.RegisteredSource(b); ok {
		return r, nil
	}
	return e.copyOf(m, b)
}

func (e *exposure) copyOf(m remote.Memory, b []byte) (remote.Registration, error) {
	r, err := m.StandInSource(len(b))
	if err != nil {
		return r, err
	}
	open := e.src.use(func() { copy(r.Bytes, b) })
	if !open {
		r.Release()
		return r, net.ErrClosed
	}
	return r, nil
}

func (s *session) track(e *exposure) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return false
	}
	s.lastTag++
	s.offered++
	e.offer.id, s.exposures[s.lastTag] = s.lastTag, e
	e.lease = s.expect("release a body that was exposed to it", nil)
	return true
}

func (s *session) releaseArrived(f frame) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.exposures[f.id]
	if e == nil {
		return violation("it released something that was not exposed")
	}
	delete(s.exposures, f.id)
	if f.flags&flagRead != 0 {
		s.stats.sentByRead.Add(uint64(e.offer.size))
	}
	s.progress.Add(1)
	go e.end() // which waits for the device
	return nil
}

func (e *exposure) end() {
	e.lease.stop()
	_ = e.grant.Revoke() // which quarantines the bytes if it fails
	e.s.mu.Lock()
	e.s.offered--
	e.s.giveExposure()
	e.s.mu.Unlock()
	e.src.exposures.Done()
}
