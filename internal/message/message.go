// Package message is a connection of package rcqp: messages, windows and transfers, as frames in
// a stream. So all of them work on any path, and go on across a change of it. Only where a device
// can confine a key does a transfer leave the stream, as READs and WRITEs.
//
// docs/protocol.md has the layouts.
package message

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/vector"
)

// A frame starts with a word that has its kind above its size.
type kind uint32

const (
	kindMessage kind = iota
	kindControl
	// These start with the tag of a request, and then have the next of its bytes.
	kindReadData
	kindWriteData
)

const (
	// PrefixSize is the size of that word.
	PrefixSize = 4
	kindShift  = 29
	tagSize    = 4

	// MaxSize is the largest limit on a message's size.
	MaxSize = 1 << maxShift
	// maxSmall is the size up to which copying a message costs less than handling it alone.
	maxSmall = 512
	// maxChunk is the most of a transfer's bytes in one frame. Messages go between two.
	maxChunk = 1 << 20
)

var le = binary.LittleEndian

func prefix(k kind, size int) uint32 { return uint32(k)<<kindShift | uint32(size) }

// Config is what the two ends have agreed on, and this end's own settings.
type Config struct {
	Own, Peer    Hello
	TrustPeers   bool
	CloseTimeout time.Duration
}

// A Conn is one end. It is safe for concurrent use.
type Conn struct {
	// granted is the count of message bytes up to which the peer has room. It comes first for alignment.
	granted atomic.Uint64

	// These never change. Closing owner closes stream.
	Config
	owner   net.Conn
	stream  *stream.Conn
	maxSize int

	// sending orders the senders of messages, and guards sent. writing is for one frame.
	sending, writing turn
	sent             uint64
	out              output
	// quick says that Put may stand in for both turns with the stream's lock. small counts the Sends in a
	// row of one small message, and packed is Put's frame.
	quick  atomic.Bool
	small  int
	packed [PrefixSize + maxSmall]byte
	// unusual says that err is set, Close has been called, or controls are waiting.
	unusual atomic.Bool
	// in belongs to the goroutine that has the reader's role.
	in input

	// mu guards the fields below. sleepers wait for a change in any of them.
	mu       sync.Mutex
	sleepers []chan struct{}
	reading  bool
	closed   bool
	lookout  lookout
	// err is why the input has ended.
	err error

	// inbox has the messages that have arrived. received counts the bytes of all, consumed those that
	// the program has taken, and promised those that the peer may send. needed says that it waits.
	inbox                        fifo.Queue[Buffer]
	received, consumed, promised uint64
	needed                       bool
	// askedAt is what granted was when this end last asked for more.
	askedAt uint64
	// controls are frames to send, and flushing says that a goroutine does that.
	controls []byte
	flushing bool
	scratch  [32]byte

	owning
	requesting
}

// New takes a connection of package conn whose hellos have been exchanged.
func New(owner net.Conn, s *stream.Conn, cfg Config) *Conn {
	c := &Conn{Config: cfg, owner: owner, stream: s, maxSize: min(cfg.Own.MaxSize, cfg.Peer.MaxSize), promised: uint64(cfg.Own.Window)}
	c.granted.Store(uint64(cfg.Peer.Window))
	c.sending.init()
	c.writing.init()
	c.in.hook.interrupt = func() { _ = s.SetReadDeadline(vector.LongAgo) }   // which fails only after Close
	c.out.hook.interrupt = func() { _ = s.SetWriteDeadline(vector.LongAgo) } // the same
	lookIn := c.lookIn                                                       // bound once, or each tick would allocate
	c.lookout.timer.Func = func() { go lookIn() }
	s.Forgive()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.startLookout()
	return c
}

// Open sends a listener's hello, ahead of all else. It first calls share, which may give c to others.
func (c *Conn) Open(hello []byte, share func()) {
	c.writing.try()
	share()
	c.finish(hello, true)
}

// MaxMessageSize returns the lesser of the two ends' limits.
func (c *Conn) MaxMessageSize() int { return c.maxSize }

// Owner returns the connection that carries c.
func (c *Conn) Owner() net.Conn { return c.owner }

// Stream returns its stream.
func (c *Conn) Stream() *stream.Conn { return c.stream }

// wake needs mu.
func (c *Conn) wake() {
	for _, woken := range c.sleepers {
		woken <- struct{}{}
	}
	c.sleepers = c.sleepers[:0]
}

var alarms = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

// sleep drops mu until something has changed, or ctx has ended.
func (c *Conn) sleep(ctx context.Context) {
	woken := alarms.Get().(chan struct{})
	defer alarms.Put(woken)
	c.sleepers = append(c.sleepers, woken)
	c.mu.Unlock()
	select {
	case <-woken:
		c.mu.Lock()
	case <-ctx.Done():
		c.mu.Lock()
		if i := slices.Index(c.sleepers, woken); i >= 0 {
			c.sleepers = slices.Delete(c.sleepers, i, i+1)
		} else {
			<-woken
		}
	}
}

var errPeerClosed = fmt.Errorf("%w: the peer has closed the connection", syscall.EPIPE)

// outputError says why nothing more can be sent, or returns nil. It needs mu.
func (c *Conn) outputError() error {
	switch {
	case c.closed:
		return net.ErrClosed
	case c.err == io.EOF:
		return errPeerClosed
	}
	return c.err
}

// Close returns once the messages that were sent have left the process, and nothing touches the
// program's memory any more.
func (c *Conn) Close() error {
	c.mu.Lock()
	again := c.closed
	c.closed = true
	c.unusual.Store(true)
	c.lookout.timer.Stop()
	c.wake()
	c.mu.Unlock()
	if again {
		return net.ErrClosed
	}
	// A message that has begun goes whole. Any other frame is cut short.
	ctx, cancel := context.WithTimeout(context.Background(), c.CloseTimeout)
	defer cancel()
	c.out.hook.interrupt()
	err := c.writing.take(ctx)
	if err != nil {
		c.stream.Abort()
		err = fmt.Errorf("the peer did not take the last message within %v, so that is lost; it may be frozen or cut off", c.CloseTimeout)
		_ = c.writing.take(context.Background()) // which cannot fail
	}
	c.out.hook.remove()
	c.writing.give()
	if closeErr := c.owner.Close(); err == nil && !errors.Is(closeErr, net.ErrClosed) {
		err = closeErr
	}

	c.mu.Lock()
	for c.reading {
		c.sleep(context.Background())
	}
	c.in.hook.remove()
	c.inbox, c.controls = fifo.Queue[Buffer]{}, nil
	c.mu.Unlock()
	c.closeWindows()
	return err
}

// A Handle lets a public type carry a Conn for other packages of this module without
// a public method: the type embeds it under an unexported alias.
type Handle struct{ c *Conn }

func (h *Handle) handle() *Handle { return h }

type carrier interface{ handle() *Handle }

// Attach makes a value that embeds a Handle carry c.
func Attach(to carrier, c *Conn) { to.handle().c = c }

// Of returns the Conn of a value that embeds a Handle.
func Of(from carrier) *Conn { return from.handle().c }
