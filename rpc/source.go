package rpc

import (
	"slices"
	"sync"

	"go.uber.org/atomic"
)

// A source is a deferred body, which the peer pulls in pieces.
type source struct {
	body segments
	size int64
	// inPlace says that the owner waits for the peer, so that body itself can be
	// exposed. Otherwise a copy is.
	inPlace bool
	pulls   atomic.Int32
	// exposures counts what the peer has not released.
	exposures sync.WaitGroup
	closing   chan struct{}

	// mu is held to use body, which is never for longer than a copy takes, and
	// guards closed.
	mu     sync.RWMutex
	closed bool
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
	}
	open := src.pulls.Inc()
	if open > maxPulls {
		return violation("it has more than %d pulls open for one body", maxPulls)
	}
	go s.servePull(src, req, f.flags&flagMayRead != 0 && s.reads)
	return nil
}

func (s *session) servePull(src *source, req pullRequest, mayRead bool) {
	parts := src.body.slice(req.offset, int64(req.size))
	mayRead = mayRead && (src.inPlace || !s.compresses(src, parts[0]))
	for first := true; len(parts) > 0; first = false {
		// The peer may open another pull as soon as it has the last part.
		done := func(n int) {
			parts.skip(n)
			if len(parts) == 0 {
				src.pulls.Add(-1)
			}
		}
		// A part at either end may be small only because the pull cut it.
		cut := src.inPlace && (first || len(parts) == 1)
		if b := parts[0]; mayRead && (len(b) >= minExposure || cut) {
			e := s.expose(src, b)
			if e != nil {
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
		queued := s.streamChunk(src, req.tag, parts.slice(0, int64(n)), done)
		if !queued {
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
	return s.out.awaitRoom(bulkQueueLimit, src.closing) && src.use(func() {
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
