package rpc

import (
	"context"
	"strings"
	"time"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/vector"
)

// A remoteBody is a large body at its receiver. One goroutine at a time fetches from it.
//
// A pull costs a round trip, so a sender may push the body right behind its announcement. That is
// only an offer: the receiver keeps no byte for which it has no place, and pulls those later. A
// server pushes its replies. A client pushes the requests of a method whose handler has last taken
// its whole body within promptTime, and the server then waits up to pushWait for it to do so again.
type remoteBody struct {
	s    *session
	id   uint64
	size int64
	// pushed is for the first fetch.
	pushed    *pull
	announced time.Time
	prompt    bool
}

const (
	promptTime = time.Millisecond
	pushWait   = 2 * promptTime
	// minRead is the size of the smallest range that is worth a READ.
	minRead = 16 << 10
)

// newRemoteBody needs the session's mu.
func (s *session) newRemoteBody(id uint64, size int64, flags frameFlags) *remoteBody {
	b := &remoteBody{s: s, id: id, size: size, announced: time.Now()}
	if flags&flagPushed != 0 {
		b.pushed = &pull{s: s, source: id, tag: id | pushTag, claimed: make(chan struct{}), changed: make(chan struct{}, 1)}
		s.pulls[b.pushed.tag] = b.pushed
	}
	return b
}

// awaitClaim holds up the connection. A caller claims its reply as soon as it runs, but a handler may not.
func (p *pull) awaitClaim() {
	var late <-chan time.Time
	select {
	case <-p.claimed:
		return
	default:
		if p.s.share != nil {
			late = time.After(pushWait)
		}
	}
	select {
	case <-p.claimed:
	case <-late:
		p.mu.Lock()
		unclaimed := p.size == 0
		p.late = unclaimed
		p.mu.Unlock()
		if unclaimed {
			p.close(1)
		}
	}
}

// claim gives a push its target, unless it is too late for that.
func (p *pull) claim(dst [][]byte, size int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || p.late {
		return false
	}
	p.size, p.rest = size, dst
	close(p.claimed)
	return true
}

// dropPush lets the connection go on without the body.
func (b *remoteBody) dropPush() {
	if b != nil && b.pushed != nil {
		b.pushed.close(b.size)
		b.pushed = nil
	}
}

// fetch fills the first size bytes of dst from offset on. When it returns, nothing touches them.
func (b *remoteBody) fetch(ctx context.Context, offset int64, dst [][]byte, size int64) *Error {
	if size == 0 {
		return nil
	}
	b.prompt = size == b.size && time.Since(b.announced) < promptTime
	dst = vector.Range(dst, 0, size)
	if b.pushed != nil && offset == 0 && b.pushed.claim(dst, size) {
		defer b.dropPush()
		_, err := b.pushed.await(ctx)
		return err
	}
	b.dropPush()
	var via *rc.Path
	if b.size > b.s.cfg.ReadThreshold && size >= minRead {
		via = b.s.readPath()
	}
	return b.s.pull(ctx, b.id, offset, dst, via)
}

// The plain form needs a new slice, whose size the peer has only announced. So that starts with at
// most firstSlice, or growth times the largest body that the connection has delivered, and grows
// as bytes arrive.
const (
	firstSlice = 2 << 20
	growth     = 4
)

// fetchAll returns the body in a new slice.
func (b *remoteBody) fetchAll(ctx context.Context) (body []byte, err *Error) {
	for have := int64(0); have < b.size; have = int64(len(body)) {
		n := max(firstSlice, growth*max(have, b.s.delivered.Load()))
		if b.size <= n+n/4 { // a small rest would cost a copy of all that came before
			n = b.size
		}
		grown := unzeroed(int(n))
		copy(grown, body)
		body = grown
		if err := b.fetch(ctx, have, [][]byte{body[have:]}, n-have); err != nil {
			return nil, err
		}
	}
	if b.size > b.s.delivered.Load() {
		b.s.delivered.Store(b.size)
	}
	return body, nil
}

// unzeroed is make for a slice that is filled whole before anybody sees it. Zeroing would take as long
// as that. A strings.Builder is the one way to skip it.
func unzeroed(n int) []byte {
	var b strings.Builder
	b.Grow(n)
	b.WriteByte(0)
	return unsafe.Slice(unsafe.StringData(b.String()), n)
}
