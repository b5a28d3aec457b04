package rpc

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A source is a deferred body, which the peer pulls in pieces.
type source struct {
	body segments
	size int64
	// inPlace says that the owner waits for the peer, so that body itself can be
	// exposed. Otherwise a copy is, or body is lent where it can be taken back.
	inPlace bool
	pulls   atomic.Int32
	// exposures counts what the peer has not released.
	exposures sync.WaitGroup
	closing   chan struct{}

	// mu is held to use body, which is never for longer than a copy takes, and
	// guards closed.
	mu     sync.RWMutex
	closed bool
	// The session's mu guards lent.
	lent []grant
}

func (s *session) openSource(id uint64, body segments, inPlace bool) *source {
	src := &source{body: slices.Clone(body), size: body.size(), inPlace: inPlace, closing: make(chan struct{})}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sources[id] = src
	return src
}

// closeSource returns when neither this process, its device nor the peer touches
// the body. It also waits for the copies to be revoked, unless cancel is closed.
func (s *session) closeSource(id uint64, src *source, cancel <-chan struct{}) {
	s.mu.Lock()
	delete(s.sources, id)
	s.mu.Unlock()
	src.mu.Lock()
	src.closed = true
	src.mu.Unlock()
	close(src.closing)
	if src.inPlace || cancel == nil {
		src.exposures.Wait()
		return
	}
	revoked := make(chan struct{})
	go func() {
		src.exposures.Wait()
		close(revoked)
	}()
	select {
	case <-revoked:
	case <-cancel:
		s.mu.Lock()
		lent := slices.Clone(src.lent)
		s.mu.Unlock()
		if len(lent) > 0 {
			s.direct.takeBack(lent)
		}
	}
}

// use runs f unless the source has been closed.
func (src *source) use(f func()) bool {
	src.mu.RLock()
	defer src.mu.RUnlock()
	if !src.closed {
		f()
	}
	return !src.closed
}

func (s *session) pullArrived(f frame) error {
	req, err := parsePull(f.payload)
	if err != nil {
		return err
	}
	s.mu.Lock()
	src := s.sources[f.id]
	s.mu.Unlock()
	switch {
	case src == nil: // the call was cancelled, which the peer is about to learn
		return nil
	case req.offset > src.size-int64(req.size):
		return violation("it pulled beyond the end of a body")
	case src.pulls.Add(1) > maxPulls:
		return violation("it has more than %d pulls open for one body", maxPulls)
	}
	go s.servePull(src, req, f.flags&flagMayRead != 0 && s.direct != nil)
	return nil
}

func (s *session) servePull(src *source, req pullRequest, mayRead bool) {
	parts := src.body.slice(req.offset, int64(req.size))
	mayRead = mayRead && (src.inPlace || !s.compresses(src, parts[0]))
	for first := true; len(parts) > 0; first = false {
		// The peer may open another pull as soon as it has the last part.
		done := func(n int) {
			if parts.skip(n); len(parts) == 0 {
				src.pulls.Add(-1)
			}
		}
		// A part at either end may be small only because the pull cut it.
		cut := src.inPlace && (first || len(parts) == 1)
		if b := parts[0]; mayRead && (len(b) >= minExposure || cut) {
			if e := s.expose(src, b); e != nil {
				done(len(b))
				s.out.send(kindExpose, 0, req.tag, e.offer.encode())
				continue
			}
			mayRead = false
			src.use(func() { s.stats.fallbacks.Add(1) })
		}
		n := chunkSize
		if mayRead {
			n = len(parts[0])
		}
		if !s.streamChunk(src, req.tag, parts.slice(0, int64(n)), done) {
			return
		}
	}
}

// compresses reports whether a piece that starts with b is better compressed than READ.
func (s *session) compresses(src *source, b []byte) (shrinks bool) {
	if s.codec.compression != NoCompression {
		src.use(func() {
			c, buf := s.codec.encode(b[:min(len(b), minExposure)])
			recycle(buf)
			shrinks = c.compressed
		})
	}
	return shrinks
}

func (s *session) streamChunk(src *source, tag uint64, parts segments, done func(int)) bool {
	select {
	case s.bulkTurn <- struct{}{}:
		defer func() { <-s.bulkTurn }()
	case <-src.closing:
		return false
	}
	return s.out.awaitRoom(bulkBacklog, src.closing) && src.use(func() {
		b, joined := parts.joined()
		c, packed := s.codec.encode(b)
		head := c.head()
		done(c.size)
		s.countSent(c)
		s.out.send(kindData, c.flags(), tag, head[:], c.bytes)
		s.progress.Add(1)
		inlineBody{joined, packed}.recycle()
	})
}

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
