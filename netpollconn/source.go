package netpollconn

import (
	"net"
	"os"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/pool"
)

// A source is a connection's input. The methods are those of engine.Conn.
type source interface {
	Drain(to engine.Sink, want int) error
	AwaitArrival() error
	Unread() int
	OnInputEnd(func())
	SetReadDeadline(time.Time) error
}

// An intake adds a source's bytes to a reader.
type intake struct {
	r *reader
	// want is how many bytes the reader waits for, in all.
	want int
}

func (in *intake) MayKeep() bool { return in.r.conn.loans.mayLend(toReader) }

// Keep takes ownership of buf, which holds b.
func (in *intake) Keep(b []byte, buf pool.Buffer) {
	in.r.spans.Push(span{bytes: b, block: newLentBlock(buf, in.r.conn.loans)})
	in.r.size.Add(int64(len(b)))
}

// Copy keeps what the reader waits for in one block, which saves Next a second copy.
func (in *intake) Copy(b []byte) {
	r := in.r
	have := r.buffered()
	var last *span
	if have > 0 {
		last = r.spans.At(r.spans.Len() - 1)
	}
	if last == nil || last.block.room() < len(b) {
		if size := max(in.want, have+len(b)); have < in.want && size <= maxBlock && have <= size/2 {
			r.join(have, size)
		} else {
			// The peer may have announced a size that it never sends.
			r.spans.Push(span{block: newBlock(max(len(b), min(in.want-have, maxBlock))), owns: true})
		}
		last = r.spans.At(r.spans.Len() - 1)
	}
	last.extend(b)
	r.size.Add(int64(len(b)))
}

// A prefetcher is the source for any other net.Conn, such as the TCP fallback. Its
// goroutine reads ahead, since only that shows that the peer has gone.
type prefetcher struct {
	conn net.Conn

	// mu guards the fields below, and changed is signalled when one of them does.
	mu       sync.Mutex
	changed  sync.Cond
	unread   []byte
	err      error
	deadline time.Time
}

// readAhead is how much may be unread before a prefetcher waits.
const readAhead = 64 << 10

func newPrefetcher(c net.Conn) *prefetcher {
	p := &prefetcher{conn: c}
	p.changed.L = &p.mu
	return p
}

// OnInputEnd starts the goroutine, which calls f when a read fails.
func (p *prefetcher) OnInputEnd(f func()) {
	go func() {
		buf := make([]byte, 16<<10)
		for more := true; more; {
			more = p.prefetch(buf)
		}
		f()
	}()
}

// prefetch reads once into buf, queues the bytes, and waits until there is room for more.
func (p *prefetcher) prefetch(buf []byte) (more bool) {
	n, err := p.conn.Read(buf)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		p.unread, p.err = append(p.unread, buf[:n]...), err
	}
	p.changed.Broadcast()
	for len(p.unread) >= readAhead && p.err == nil {
		p.changed.Wait()
	}
	return p.err == nil
}

func (p *prefetcher) update(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
	p.changed.Broadcast()
}

func (p *prefetcher) close() { p.update(func() { p.unread, p.err = nil, net.ErrClosed }) }

func (p *prefetcher) SetReadDeadline(t time.Time) error {
	p.update(func() { p.deadline = t })
	return nil
}

func (p *prefetcher) Unread() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.unread)
}

func (p *prefetcher) AwaitArrival() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.await(false)
}

// await waits for input, until the deadline if timed is set. The caller holds mu.
func (p *prefetcher) await(timed bool) error {
	for len(p.unread) == 0 {
		switch left := time.Until(p.deadline); {
		case p.err != nil:
			return p.err
		case !timed || p.deadline.IsZero():
			p.changed.Wait()
		case left <= 0:
			return os.ErrDeadlineExceeded
		default:
			timer := time.AfterFunc(left, func() { p.update(func() {}) })
			p.changed.Wait()
			timer.Stop()
		}
	}
	return nil
}

func (p *prefetcher) Drain(to engine.Sink, _ int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.await(true); err != nil {
		return err
	}
	to.Copy(p.unread)
	p.unread = p.unread[:0]
	p.changed.Broadcast()
	return nil
}
