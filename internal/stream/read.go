package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/wire"
)

type reader struct {
	side
	// ahead holds bytes that were read only to reach the records behind them.
	ahead []byte
	// more is where a read from the kernel may go on after its first slice.
	more [][]byte
	// last is how much the last Read gave. trickle counts the Reads in a row that found little,
	// while written bytes had been written and no more.
	last, trickle int
	written       uint64

	// The record in hand has left bytes to come, of which the first is at that offset. replay
	// says that it is a Replay.
	at     uint64
	left   int
	replay bool
	// input says that TCP may have a record, and instant that the path which the last Moved
	// meant is Instant.
	input, instant bool
	// offered says that a final offer has come.
	offered bool
	coding  coding
	// end is how TCP's input has ended, and err the error of every later Read.
	end, err error
	// grace ends a path whose peer has gone with no last word.
	grace *time.Timer
	// marker is what seeking looks for.
	marker wire.Digest
}

// Ready and Arm make the reader a poller.Condition.
func (r *reader) Ready() bool { return r.news.Load() != 0 || r.path.Ready(path.Input, r.offset) }
func (r *reader) Arm()        { r.path.Arm(path.Input) }

// onPath reports whether the next byte is to come by a fast path.
func (r *reader) onPath() bool { return r.moved || r.at > r.offset }

// Read implements io.Reader.
func (c *Conn) Read(p []byte) (int, error) { return c.read(p, mayPark) }

// ReadPolling is like Read, but returns nothing rather than park.
func (c *Conn) ReadPolling(p []byte) (int, error) { return c.read(p, maySpin) }

// TryRead is like Read, but returns nothing rather than wait, and ignores the deadline.
func (c *Conn) TryRead(p []byte) (int, error) { return c.read(p, mayNotWait) }

// ReadBuffers is like Read into the slices, one after the other. None is empty.
func (c *Conn) ReadBuffers(bufs [][]byte) (total int, err error) {
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	defer func() { r.more, r.last = nil, total }()
	for how := mayPark; len(bufs) > 0; how = mayNotWait {
		r.more = bufs[1:]
		n, err := c.await(bufs[0], how)
		r.add(n)
		total += n
		if total == 0 {
			return 0, err
		}
		if n != len(bufs[0]) { // it has found no more, or the kernel has gone on into the others
			break
		}
		bufs = bufs[1:]
	}
	return total, nil
}

// How far a call may go to get its bytes.
type patience uint8

const (
	mayNotWait patience = iota
	maySpin
	mayPark
)

func (c *Conn) read(p []byte, how patience) (n int, err error) {
	r := &c.in
	r.mu.Lock()
	if r.trickle >= trickleReads {
		c.letWriterOn()
	}
	looked := r.news.Load() == 0 && r.usual() && len(p) > 0
	if looked {
		n, err = r.path.Read(p, r.offset)
		r.offset += uint64(n)
	}
	if n == 0 {
		n, err = c.readOn(p, how, looked && err == nil)
	}
	r.add(n)
	r.last = n
	if r.instant && r.moved {
		c.noteTrickle(n < len(p))
	}
	r.mu.Unlock()
	return n, err
}

// readOn is the rest of read. empty says that the path has just had nothing.
func (c *Conn) readOn(p []byte, how patience, empty bool) (int, error) {
	if len(p) == 0 {
		return 0, refusal(c.in.news.Load()&newsClosed, nil)
	}
	if empty && !c.waitOnPath(how) {
		return 0, nil
	}
	return c.await(p, how)
}

// waitOnPath reports false if the call's patience has ended.
func (c *Conn) waitOnPath(how patience) bool {
	r := &c.in
	if how == mayPark {
		r.waiter.Wait(r, c.load(&r.side, r.last >= bulkSize), r.path.Bell())
		return true
	}
	return how == maySpin && r.waiter.Spin(r, c.briefLoad(&r.side, r.last >= bulkSize)) == poller.Spin
}

// usual reports whether the next bytes are the path's, and TCP has nothing to say.
func (r *reader) usual() bool {
	return r.moved && !r.input && r.path != nil && r.end == nil && r.err == nil && len(r.ahead) == 0
}

// AwaitInput waits until Read would not.
func (c *Conn) AwaitInput() error {
	c.in.mu.Lock()
	defer c.in.mu.Unlock()
	if _, err := c.await(nil, mayPark); !errors.Is(err, errInput) {
		return err
	}
	return nil
}

// errInput is the result of taking no bytes, where there are some.
var errInput = errors.New("there is input")

func (c *Conn) await(p []byte, how patience) (int, error) {
	r := &c.in
	for {
		if news := r.news.Load(); news != 0 {
			if how == mayNotWait {
				news &^= newsExpired
			}
			if err := refusal(news, io.EOF); err != nil {
				return 0, err
			}
			c.tendInput()
		}
		if len(r.ahead) > 0 {
			return r.takeAhead(p)
		}
		var n int
		var err error
		usual := r.usual() && len(p) > 0
		if usual {
			n, err = r.path.Read(p, r.offset)
			r.offset += uint64(n)
		}
		if !usual || err != nil {
			n, err = c.take(p, how == mayPark)
		}
		switch {
		case n > 0:
			return n, nil
		case err == errAgain: //nolint:errorlint // it is never wrapped
		case err != nil || !r.onPath() || r.path == nil || !c.waitOnPath(how):
			return 0, err
		}
	}
}

// briefLoad is for a spin that ends by itself, whatever the Poll setting is.
func (c *Conn) briefLoad(s *side, bulk bool) poller.Load {
	load := c.load(s, bulk)
	if load.Mode == poller.Always {
		load.Mode = poller.Auto
	}
	return load
}

func (r *reader) takeAhead(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, errInput
	}
	n, err := fault.Copy(p, r.ahead)
	r.ahead = r.ahead[n:]
	if len(r.ahead) == 0 {
		r.ahead = nil
	}
	return n, err
}

// take returns the next bytes, wherever they are. With wait it may wait for TCP, and never for a
// path. Otherwise it returns nothing if they have not arrived.
func (c *Conn) take(p []byte, wait bool) (n int, err error) {
	switch r := &c.in; {
	case r.err != nil:
		return 0, r.err
	case r.coding != framed:
		n, err = c.takeRaw(p, wait)
	case r.end == nil && (r.left == 0 || r.at < r.offset) && (r.input || !r.onPath() || r.path == nil && r.at <= r.offset):
		return 0, c.takeRecord(wait && (!r.onPath() || r.path == nil && r.at <= r.offset))
	case r.onPath():
		n, err = c.takeFromPath(p)
		r.offset += uint64(n)
		return n, err
	default:
		n, err = c.takeData(p, wait)
	}
	if n > 0 {
		c.in.offset += uint64(n)
		c.noteTCP(&c.in.side, n)
	}
	return n, err
}

func (c *Conn) takeFromPath(p []byte) (n int, err error) {
	r := &c.in
	if r.path != nil {
		if len(p) == 0 && r.path.Ready(path.Input, r.offset) && r.path.Unread() > 0 {
			return 0, errInput
		}
		n, err = r.path.Read(p, r.offset)
	}
	switch {
	case n > 0 || err == nil && r.end == nil && r.path != nil:
		return n, nil
	case errors.Is(err, syscall.EFAULT):
		return 0, err
	case errors.Is(err, path.ErrDone):
		c.dropInputPath()
		return 0, errAgain
	case err != nil:
		return 0, c.failInput(err)
	case r.end != nil && r.end != io.EOF:
		return 0, c.failInput(r.end)
	case r.instant && r.at <= r.offset && (r.path == nil || r.path.Unread() == 0):
		return 0, c.failInput(io.EOF)
	case r.path == nil || r.instant:
		return 0, c.failInput(errNoLastWord)
	}
	// The last frames may be behind TCP's end. So may the peer's disconnect, for ever.
	if r.grace == nil {
		p := r.path
		r.grace = time.AfterFunc(endGrace, func() { p.Fail(path.ErrPeerLeft) })
	}
	return 0, nil
}

const endGrace = 2 * time.Second

var errNoLastWord = wire.Reset(errors.New("the fast path ended before the stream did; the peer's process may have exited without Close"))

// failInput makes err, which may be io.EOF, the result of every Read from now on.
func (c *Conn) failInput(err error) error {
	r := &c.in
	r.err = err
	if err != io.EOF && r.traits.Patience != 0 {
		c.observer.Lost(err)
	}
	c.dropDonePath()
	return err
}

// inputFailed takes in an error of the socket, and returns what the step that met it should.
func (c *Conn) inputFailed(err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, net.ErrClosed) || errors.Is(err, syscall.EFAULT) {
		return c.interrupted(&c.in.side, err)
	}
	c.in.end = err
	if err != io.EOF && c.in.path != nil { // which would go on taking bytes
		c.tell(&c.out.side, newsShut)
	}
	return errAgain
}

// tendInput acts on the news that do not stay.
func (c *Conn) tendInput() {
	r := &c.in
	news := r.news.And(^uint32(newsPath | newsInput))
	r.input = r.input || news&newsInput != 0
	if news&newsPath != 0 {
		c.takeUp(&r.side)
		c.dropDonePath()
		c.watchRecords() // the last Moved may have meant an earlier path
	}
}

// watchRecords has TCP wake a reader that is to wait on the path.
func (c *Conn) watchRecords() {
	if r := &c.in; r.path != nil && r.onPath() {
		r.input = true
		if err := c.watchFor(forRecords, true); err != nil && r.path.Err() == nil {
			r.path.Fail(err)
		}
	}
}

// dropDonePath lets go of a path that has ended, once it has nothing more for the reader.
func (c *Conn) dropDonePath() {
	r := &c.in
	if r.path == nil {
		return
	}
	// Reading also drops the bytes that have come by TCP meanwhile, and so returns their credits.
	if _, err := r.path.Read(nil, r.offset); errors.Is(err, path.ErrDone) || r.err != nil && r.path.Err() != nil {
		c.dropInputPath()
	}
}

func (c *Conn) dropInputPath() {
	r := &c.in
	if r.grace != nil {
		r.grace.Stop()
		r.grace = nil
	}
	_ = c.watchFor(forRecords, false) // which can fail only to start a watch
	r.path.StopReading()
	c.letGo(&r.side)
}

// A reader that keeps up with a stream of small writes takes each cache line away while the writer
// still fills it, which slows both severalfold. So after trickleReads such Reads it lets the writer
// get ahead for trickleWait. One that writes in between is in a conversation, and never waits.
const (
	trickleReads = 8
	trickleWait  = time.Microsecond
	trickleSize  = 16 << 10
)

func (c *Conn) noteTrickle(short bool) {
	r := &c.in
	if written := c.out.count.Load(); written != r.written || r.last >= trickleSize {
		r.written, r.trickle = written, 0
	} else if short {
		r.trickle++
	} else {
		r.trickle = min(r.trickle, trickleReads-1)
	}
}

func (c *Conn) letWriterOn() {
	if r := &c.in; r.moved && r.waiter.Polling() && c.out.count.Load() == r.written {
		for end := poller.Now() + trickleWait; poller.Now() < end; {
		}
	}
}

// ReadBuffer is like TryRead for one large frame of an RDMA path, whose registered buffer the
// caller must release. It returns nothing unless the next bytes are such a frame.
func (c *Conn) ReadBuffer() (b []byte, buf pool.Buffer) {
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	if p, ok := r.path.(*rc.Path); ok && r.moved && len(r.ahead) == 0 && r.err == nil && r.news.Load() == 0 {
		b, buf = p.ReadBuffer(r.offset)
		r.offset += uint64(len(b))
		r.count.Add(uint64(len(b)))
	}
	return b, buf
}

// Polling reports whether the reader's last wait needed no event.
func (c *Conn) Polling() bool { return c.bell.Load() != nil && c.in.waiter.Polling() }
