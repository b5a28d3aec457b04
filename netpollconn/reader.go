package netpollconn

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/cloudwego/netpoll"
	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fifo"
)

// A span is unread bytes. It holds one reference to their block.
type span struct {
	bytes []byte
	block *block
	// owns says that the span ends at the end of a heap block's used part, and is
	// the only one that may append there.
	owns bool
}

// A reader implements netpoll.Reader. Only Len may overlap with its other methods.
type reader struct {
	// size counts the bytes in spans. It is atomic for Len, and first for alignment.
	size atomic.Int64
	// conn is nil in the result of Slice, which has all its bytes from the start.
	conn  *connection
	spans fifo.Queue[span]
	// spent keeps the blocks that the program may have slices of, until Release.
	spent []*block
}

func (r *reader) buffered() int { return int(r.size.Load()) }

func (r *reader) Len() int {
	if r.conn == nil {
		return r.buffered()
	}
	return r.conn.unread(maxAhead, true)
}

func (r *reader) await(n int) error {
	switch {
	case n <= r.buffered():
		return nil
	case r.conn == nil:
		return fmt.Errorf("netpollconn: %d bytes were asked of a slice that has %d left", n, r.buffered())
	}
	return r.conn.fill(n)
}

// skip passes the next n bytes, which must be there, to visit, and drops them.
func (r *reader) skip(n int, visit func(span)) {
	r.size.Add(-int64(n))
	for n > 0 {
		s := r.spans.At(0)
		part := min(n, len(s.bytes))
		visit(span{bytes: s.bytes[:part:part], block: s.block})
		n, s.bytes = n-part, s.bytes[part:]
		if len(s.bytes) == 0 {
			r.spent = append(r.spent, r.spans.Pop().block)
		}
	}
}

func ignore(span) {}

func (r *reader) push(s span) {
	r.spans.Push(s)
	r.size.Add(int64(len(s.bytes)))
}

// tail returns the span that the next bytes extend, or nil if they need a new block. It keeps the
// want bytes that the reader waits for in one block, which saves Next a second copy.
func (r *reader) tail(want int) *span {
	have := r.buffered()
	if have == 0 {
		return nil
	}
	last := func() *span { return r.spans.At(r.spans.Len() - 1) }
	if have+last().block.room() < want && want <= maxBlock && have <= want/2 {
		r.join(have, want)
	}
	if last().block.room() == 0 {
		return nil
	}
	return last()
}

// join makes the first n bytes one span, with room for size in all. It extends the
// first span if it can, so that a Peek that grows copies each byte only about twice.
func (r *reader) join(n, size int) {
	var first span
	if r.spans.Len() > 0 && r.spans.At(0).owns && len(r.spans.At(0).bytes)+r.spans.At(0).block.room() >= size {
		first = r.spans.Pop()
	} else {
		first = span{block: newBlock(size), owns: true}
	}
	for len(first.bytes) < n {
		s := r.spans.At(0)
		part := min(n-len(first.bytes), len(s.bytes))
		first.extend(s.bytes[:part])
		s.bytes = s.bytes[part:]
		if len(s.bytes) == 0 {
			r.spent = append(r.spent, r.spans.Pop().block)
		}
	}
	r.spans.PushFront(first)
}

// extend appends b. The span must own its block, and that must have room.
func (s *span) extend(b []byte) {
	mem := append(s.block.mem, b...)
	s.block.mem, s.bytes = mem, mem[len(mem)-len(b)-len(s.bytes):]
}

func (r *reader) Peek(n int) ([]byte, error) {
	if err := r.await(n); err != nil || n <= 0 {
		return nil, err
	}
	if len(r.spans.At(0).bytes) < n {
		r.join(n, n)
	}
	return r.spans.At(0).bytes[:n:n], nil
}

func (r *reader) Next(n int) ([]byte, error) {
	p, err := r.Peek(n)
	r.skip(len(p), ignore)
	return p, err
}

func (r *reader) Skip(n int) error {
	err := r.await(n)
	if err == nil {
		r.skip(max(n, 0), ignore)
	}
	return err
}

func (r *reader) ReadBinary(n int) ([]byte, error) {
	if err := r.await(n); err != nil || n <= 0 {
		return nil, err
	}
	p := make([]byte, 0, n)
	r.skip(n, func(s span) { p = append(p, s.bytes...) })
	return p, nil
}

func (r *reader) ReadString(n int) (string, error) {
	if err := r.await(n); err != nil || n <= 0 {
		return "", err
	}
	var text strings.Builder
	text.Grow(n)
	r.skip(n, func(s span) { text.Write(s.bytes) })
	return text.String(), nil
}

func (r *reader) ReadByte() (byte, error) {
	p, err := r.Next(1)
	if err != nil {
		return 0, err
	}
	return p[0], nil
}

// Until returns all that has arrived, if the connection fails before delim comes.
func (r *reader) Until(delim byte) ([]byte, error) {
	for searched := 0; ; searched = r.buffered() {
		if err := r.await(searched + 1); err != nil {
			if r.conn == nil {
				return nil, fmt.Errorf("netpollconn: the slice holds no %q", delim)
			}
			rest, _ := r.Next(r.buffered())
			return rest, err
		}
		if i := r.index(delim, searched); i >= 0 {
			return r.Next(i + 1)
		}
	}
}

func (r *reader) index(delim byte, from int) int {
	for i, offset := 0, 0; i < r.spans.Len(); i++ {
		b := r.spans.At(i).bytes
		start := min(max(from-offset, 0), len(b))
		if at := bytes.IndexByte(b[start:], delim); at >= 0 {
			return offset + start + at
		}
		offset += len(b)
	}
	return -1
}

func (r *reader) Slice(n int) (netpoll.Reader, error) {
	if err := r.await(n); err != nil {
		return nil, err
	}
	slice := new(reader)
	if n <= 0 {
		return slice, nil
	}
	slice.size.Store(int64(n))
	r.skip(n, func(s span) {
		s.block.refs.Add(1)
		slice.spans.Push(s)
	})
	return slice, r.Release()
}

// Release ends the slices that the reader has returned.
func (r *reader) Release() error {
	if c := r.conn; c != nil && c.loans.ended.Load() && c.intake.ahead.buffered() > 0 {
		c.intake.mu.Lock() // nobody waits under it while there are such bytes
		defer c.intake.mu.Unlock()
		c.collect()
	}
	r.release()
	return nil
}

func (r *reader) release() {
	if r.conn != nil && r.conn.loans.ended.Load() {
		r.copyLentSpans()
	}
	r.spent = releaseAll(r.spent)
}

// copyLentSpans moves the unread bytes of lent blocks to the heap. After the
// connection has ended they may never be read, and their buffers would leak.
func (r *reader) copyLentSpans() {
	for i := range r.spans.Len() {
		s := r.spans.At(i)
		if s.block.lender == nil {
			continue
		}
		copied := span{block: newBlock(len(s.bytes)), owns: true}
		copied.extend(s.bytes)
		r.spent = append(r.spent, s.block)
		*s = copied
	}
}
