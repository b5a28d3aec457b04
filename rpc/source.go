package rpc

import (
	"context"

	"github.com/sluice-rdma/sluice/internal/vector"
)

// A source is a large body at its sender. The goroutine that owns the memory answers the peer's
// pulls itself, so nothing else in the process ever touches that.
type source struct {
	s    *session
	id   uint64
	body [][]byte
	size int64
	// inPlace says that body itself may be exposed to a READ. Otherwise a copy is.
	inPlace bool
	// owner ends when the owner can wait no longer, and ctx also when the peer needs no more.
	owner, ctx context.Context
	stop       context.CancelFunc
	// asked has the newest pull, which replaces any other.
	asked chan pullRequest

	// These are the owner's. exposures counts those whose end it has not yet taken from revoked.
	exposures int
	revoked   chan struct{}
	faulted   bool
}

func (s *session) newSource(owner context.Context, body [][]byte, inPlace bool) *source {
	src := &source{s: s, body: body, size: vector.Size(body), inPlace: inPlace, owner: owner, asked: make(chan pullRequest, 1)}
	src.ctx, src.stop = context.WithCancel(owner)
	return src
}

// open lets the peer pull the body by id, and returns the flags that announce it. With mayPush it
// follows its announcement unasked, unless it would go by READ.
func (src *source) open(id uint64, mayPush bool) (flags frameFlags) {
	s := src.s
	src.id, flags = id, flagDeferred
	if mayPush && (src.size <= s.peer.readThreshold || s.readPath() == nil) {
		src.asked <- pullRequest{tag: id | pushTag, size: src.size}
		flags |= flagPushed
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sources[id] = src
	return flags
}

// serve answers pulls until the source is stopped, or its owner or the session ends.
func (src *source) serve() {
	for {
		if len(src.asked) == 0 || src.ctx.Err() != nil {
			src.s.out.flush() // a pushed body takes its announcement along
		}
		select {
		case req := <-src.asked:
			src.answer(req)
		case <-src.ctx.Done():
			src.s.out.flush()
			return
		case <-src.s.failed:
			return
		}
	}
}

// close returns when neither the device nor the peer touches the body. It also waits for copies
// to be revoked, unless the owner cannot.
func (src *source) close() {
	src.stop()
	src.s.mu.Lock()
	if src.s.sources[src.id] == src {
		delete(src.s.sources, src.id)
	}
	src.s.mu.Unlock()
	cancel := src.owner.Done()
	if src.inPlace {
		cancel = nil
	}
	for src.awaitRevoked(cancel) {
	}
}

func (s *session) pullArrived(f frame) error {
	req, err := parsePull(f)
	if err != nil {
		return err
	}
	s.mu.Lock()
	src := s.sources[f.id]
	s.mu.Unlock()
	switch {
	case src == nil: // the call was cancelled, which the peer is about to learn
		return nil
	case req.offset > src.size-req.size:
		return violation("it pulled beyond the end of a body")
	}
	select {
	case <-src.asked:
	default:
	}
	src.asked <- req
	s.woke = true
	return nil
}

// answer sends a range in order: first what can be offered for a READ, and the rest in the stream.
func (src *source) answer(req pullRequest) {
	rest := vector.Range(src.body, req.offset, req.size)
	if src.s.direct != nil {
		defer context.AfterFunc(src.ctx, src.s.out.interrupt)()
	}
	mayRead := req.mayRead && src.s.reads && (src.inPlace || !src.compresses(rest))
	for len(rest) > 0 && len(src.asked) == 0 && src.ctx.Err() == nil {
		var n int
		if mayRead {
			n = src.offer(req.tag, rest)
			mayRead = n > 0
		} else {
			n = src.stream(req.tag, rest)
			if n == 0 {
				return
			}
		}
		rest = vector.Skip(rest, n)
	}
}

// compresses reports whether a range is better compressed than READ, to judge by its start.
func (src *source) compresses(rest [][]byte) bool {
	if src.s.codec.compression == NoCompression {
		return false
	}
	buf := newScratch()
	defer buf.recycle()
	c, _ := src.s.codec.encode(buf, vector.Range(rest, 0, minRead)) // the transfer meets a fault again
	return c.compressed
}

// stream sends the start of rest in one frame, and returns how much. After zero it cannot go on.
func (src *source) stream(tag uint64, rest [][]byte) (n int) {
	s := src.s
	select {
	case s.bulkTurn <- struct{}{}:
		defer func() { <-s.bulkTurn }()
	case <-src.ctx.Done():
		return 0
	}
	var err error
	if s.direct != nil && s.codec.isIdentity() {
		n, err = s.out.sendBytes(src.ctx, tag, rest)
	} else if s.out.awaitRoom(bulkQueueLimit, src.ctx.Done()) {
		n, err = src.sendChunk(tag, rest)
	}
	if err != nil {
		src.faulted = true
		return 0
	}
	s.progress.Inc()
	return n
}

// sendChunk is for a codec, or a connection that cannot be interrupted. It fails only with the memory.
func (src *source) sendChunk(tag uint64, rest [][]byte) (int, error) {
	s, buf := src.s, newScratch()
	defer buf.recycle()
	c, err := s.codec.encode(buf, vector.Range(rest, 0, chunkSize))
	if err != nil {
		s.out.send(kindData, flagFault, tag)
		return 0, err
	}
	head := c.head()
	s.countSent(c)
	s.out.send(kindData, c.flags(), tag, head[:], c.bytes)
	return c.size, nil
}

// sendProgress changes while bodies move, even if the peer takes long over one frame.
func (s *session) sendProgress() uint64 {
	if len(s.bulkTurn) == 0 {
		return s.progress.Load()
	}
	return s.progress.Load() + s.out.progress()
}
