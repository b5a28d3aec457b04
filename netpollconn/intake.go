package netpollconn

import (
	"errors"
	"os"
	"sync"

	"github.com/cloudwego/netpoll"
)

const (
	// maxAhead is how many bytes Len takes that the program has not asked for.
	maxAhead = 4 << 20
	// maxGuess is the largest block for bytes whose number is not known.
	maxGuess = 128 << 10
)

// An intake moves a connection's bytes from its source to its reader.
type intake struct {
	// ahead has the bytes that Len has taken. They are kept apart because Len may overlap with
	// the reader's other methods. It is first for alignment.
	ahead reader
	// mu guards ahead's spans and guess. It is held for each call of the source, so that one
	// which must not wait can tell that another does.
	mu sync.Mutex
	// guess is the size of the next block, which follows the traffic.
	guess int
}

// fill waits until n bytes are buffered. As in netpoll, input that has arrived beats the deadline.
func (c *connection) fill(n int) error {
	c.intake.mu.Lock()
	defer c.intake.mu.Unlock()
	c.collect()
	if c.in.buffered() < n {
		c.readLimit.start()
	}
	for have := c.in.buffered(); have < n; have = c.in.buffered() {
		err := c.source.AwaitInput()
		if (err == nil || errors.Is(err, os.ErrDeadlineExceeded)) && !c.borrow(&c.in) {
			c.receive(&c.in, n)
		}
		if err != nil && c.in.buffered() == have {
			c.noteRead(err)
			return translate(err, netpoll.ErrReadTimeout)
		}
	}
	return nil
}

// collect gives the reader what Len has taken. The caller holds the intake's lock.
func (c *connection) collect() {
	for ahead := &c.intake.ahead; ahead.spans.Len() > 0; {
		s := ahead.spans.Pop()
		ahead.size.Sub(int64(len(s.bytes)))
		c.in.push(s)
	}
}

// unread takes the bytes that have arrived, until there are limit of them, and counts them with
// those of the reader. It does not wait.
func (c *connection) unread(limit int, mayBorrow bool) int {
	ahead := &c.intake.ahead
	count := func() int { return c.in.buffered() + ahead.buffered() }
	if c.intake.mu.TryLock() {
		defer c.intake.mu.Unlock()
		for more := true; more && count() < limit; {
			more = mayBorrow && c.borrow(ahead) || c.receive(ahead, ahead.buffered()+1)
		}
	}
	return count()
}

// borrow adds the next frame to r, if that is large and its registered buffer can be lent.
func (c *connection) borrow(r *reader) bool {
	if c.stream == nil || !c.loans.mayLend(toReader) {
		return false
	}
	b, buf := c.stream.ReadBuffer()
	if len(b) > 0 {
		r.push(span{bytes: b, block: newLentBlock(buf, c.loans)})
	}
	return len(b) > 0
}

// receive reads what has arrived into a block of r, which is to have want bytes in all, and
// reports whether that has filled the block. It leaves an error for the next wait to find.
func (c *connection) receive(r *reader, want int) (full bool) {
	guess, s := &c.intake.guess, r.tail(want)
	var fresh span
	if s == nil { // The peer may have announced a size that it never sends.
		fresh = span{block: newBlock(max(*guess, min(want-r.buffered(), maxBlock))), owns: true}
		s = &fresh
	}
	b, used := s.block, len(s.block.mem)
	n, _ := c.source.TryRead(b.mem[used:cap(b.mem)])
	b.grow(n)
	s.bytes = b.mem[used-len(s.bytes):]
	full = b.room() == 0
	if full {
		*guess = min(2*cap(b.mem), maxGuess)
	} else if len(b.mem) < *guess/4 {
		*guess /= 2
	}

	switch {
	case s != &fresh:
		r.size.Add(int64(n))
	case n > 0:
		r.push(fresh)
	default:
		b.release()
	}
	return full
}

// awaitRequest waits for input, whatever the read deadline is.
func (c *connection) awaitRequest() error {
	c.intake.mu.Lock()
	defer c.intake.mu.Unlock()
	for c.in.buffered()+c.intake.ahead.buffered() == 0 {
		if err := c.source.AwaitInput(); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		c.readLimit.lift()
	}
	return nil
}

// read copies what is buffered, or else reads straight into p. So it borrows nothing, and a
// program that uses only the methods of net.Conn has nothing to release.
func (c *connection) read(p []byte) (n int, err error) {
	c.intake.mu.Lock()
	defer c.intake.mu.Unlock()
	c.collect()
	if c.in.buffered() > 0 || len(p) == 0 {
		c.in.skip(min(len(p), c.in.buffered()), func(s span) { n += copy(p[n:], s.bytes) })
	} else {
		c.readLimit.start()
		n, err = c.source.Read(p)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			n, _ = c.source.TryRead(p)
			if n > 0 {
				err = nil
			}
		}
	}
	c.in.release()
	return n, err
}
