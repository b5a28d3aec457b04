package rpc

import (
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An exposure is one range that the peer may READ until it releases it. It can
// outlive its call.
type exposure struct {
	s       *session
	src     *source
	offer   offer
	bytes   []byte
	staging pool.Buffer // holds bytes, unless they are the source's own
	grant   grant
	lease   *time.Timer
}

// takeExposure counts one more exposure. A body that is read in place waits for
// its turn rather than be copied. That cannot deadlock, because the peer had its
// target ready before it pulled.
func (s *session) takeExposure(src *source) bool {
	for {
		s.mu.Lock()
		room := s.exposed < maxExposures
		if room {
			s.exposed++
		}
		s.mu.Unlock()
		if room || !src.inPlace {
			return room
		}
		select {
		case <-s.direct.freed:
		case <-src.closing:
			return false
		case <-s.failed:
			return false
		}
	}
}

// giveExposure undoes takeExposure. The caller holds mu.
func (s *session) giveExposure() {
	s.exposed--
	select {
	case s.direct.freed <- struct{}{}:
	default:
	}
}

// expose returns nil if that would have to wait for memory.
func (s *session) expose(src *source, b []byte) *exposure {
	if !s.takeExposure(src) {
		return nil
	}
	e := &exposure{s: s, src: src, bytes: b}
	counted, ok, lend := false, false, !src.inPlace && s.direct.lends()
	src.use(func() {
		src.exposures.Add(1)
		counted, ok = true, src.inPlace || lend || e.stage()
	})
	if ok {
		e.grant, ok = s.direct.grant(e.bytes, lend)
	}
	if ok {
		// Binding can wait for the peer, so the source may have closed meanwhile.
		tracked := false
		src.use(func() {
			e.offer = offer{addr: verbs.Address(e.bytes), key: e.grant.key, size: len(b), sum: s.codec.sum(e.bytes)}
			tracked = s.track(e, lend)
		})
		if tracked {
			return e
		}
		s.direct.revoke(e.grant, e.bytes)
	}
	e.staging.TryRelease()
	if counted {
		src.exposures.Done()
	}
	s.mu.Lock()
	s.giveExposure()
	s.mu.Unlock()
	return nil
}

func (e *exposure) stage() (ok bool) {
	size := pieceSize
	for size/2 >= len(e.bytes) {
		size /= 2
	}
	if e.staging, ok = e.s.direct.pool.Borrow(nil, size); ok {
		e.bytes = append(e.staging.Bytes()[:0], e.bytes...)
	}
	return ok
}

func (s *session) track(e *exposure, lent bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return false
	}
	if lent {
		e.src.lent = append(e.src.lent, e.grant)
	}
	s.lastTag++
	e.offer.id, s.exposures[s.lastTag] = s.lastTag, e
	// Revoking under a READ would end the connection anyway.
	e.lease = time.AfterFunc(s.cfg.StallTimeout, func() { s.stalled("release a body that was exposed to it") })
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
	s.giveExposure()
	if f.flags&flagRead != 0 {
		s.stats.sentByRead.Add(uint64(len(e.bytes)))
	}
	s.progress.Add(1)
	go e.end() // which makes system calls
	return nil
}

func (e *exposure) end() {
	e.lease.Stop()
	e.s.direct.revoke(e.grant, e.bytes)
	e.s.mu.Lock()
	e.src.lent = slices.DeleteFunc(e.src.lent, func(g grant) bool { return g == e.grant })
	e.s.mu.Unlock()
	e.staging.TryRelease()
	e.src.exposures.Done()
}
