package netpollconn

import (
	"bytes"
	"net"
	"os"
	"sync"
	"time"
)

// A source is a connection's input. The methods are those of stream.Conn.
type source interface {
	Read([]byte) (int, error)
	TryRead([]byte) (int, error)
	AwaitInput() error
	SetReadDeadline(time.Time) error
}

// A prefetcher is the source for a connection that cannot say that its peer has gone. Its
// goroutine reads ahead, since only that shows it.
type prefetcher struct {
	conn net.Conn

	// mu guards the fields below, and changed is signalled when one of them does.
	mu       sync.Mutex
	changed  sync.Cond
	unread   bytes.Buffer
	err      error
	deadline time.Time
}

// prefetchLimit is how much may be unread before a prefetcher waits.
const prefetchLimit = 64 << 10

// newPrefetcher starts the goroutine, which calls ended when a read fails.
func newPrefetcher(c net.Conn, ended func()) *prefetcher {
	p := &prefetcher{conn: c}
	p.changed.L = &p.mu
	_ = c.SetReadDeadline(time.Time{}) // an earlier one would end the goroutine for good
	go func() {
		buf := make([]byte, 16<<10)
		for more := true; more; {
			more = p.prefetch(buf)
		}
		ended()
	}()
	return p
}

// prefetch reads once into buf, queues the bytes, and waits until there is room for more.
func (p *prefetcher) prefetch(buf []byte) (more bool) {
	n, err := p.conn.Read(buf)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		p.unread.Write(buf[:n])
		p.err = err
	}
	p.changed.Broadcast()
	for p.unread.Len() >= prefetchLimit && p.err == nil {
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

func (p *prefetcher) close() { p.update(func() { p.unread, p.err = bytes.Buffer{}, net.ErrClosed }) }

func (p *prefetcher) SetReadDeadline(t time.Time) error {
	p.update(func() { p.deadline = t })
	return nil
}

func (p *prefetcher) AwaitInput() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.unread.Len() == 0 {
		switch left := time.Until(p.deadline); {
		case p.err != nil:
			return p.err
		case p.deadline.IsZero():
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

func (p *prefetcher) TryRead(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.unread.Len() == 0 {
		return 0, p.err
	}
	p.changed.Broadcast()
	return p.unread.Read(b)
}

func (p *prefetcher) Read(b []byte) (int, error) {
	if err := p.AwaitInput(); err != nil {
		return 0, err
	}
	return p.TryRead(b)
}
