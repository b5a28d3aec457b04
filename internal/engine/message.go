package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// flagControl marks a frame of a message connection whose payload is not part of the stream.
const flagControl = stream.NextFlag

// packSize is how much of a batch is packed at a time, so that the peer can start on it.
const packSize = 16 << 10

// messages is what a message connection adds to a stream. The Conn's lock guards all but
// the two handshakes, which never change.
type messages struct {
	own, peer *setup.Messages
	assembler message.Assembler
	windows   message.Windows
	// closing holds the exposures whose Close waits for the peer, by id.
	closing map[uint64]*Exposure
	// prefix is that of the message that is being sent.
	prefix [message.PrefixSize]byte
}

func newMessages(own, peer *setup.Messages) *messages {
	return &messages{
		own: own, peer: peer, closing: map[uint64]*Exposure{},
		assembler: message.Assembler{MaxSize: min(own.MaxSize, peer.MaxSize)},
	}
}

func (m *messages) prefixOf(body []byte) []byte {
	message.PutPrefix(m.prefix[:], len(body))
	return m.prefix[:]
}

// Handshakes returns what the two ends of a message connection said of themselves.
func (c *Conn) Handshakes() (own, peer *setup.Messages) { return c.messages.own, c.messages.peer }

// MaxMessageSize returns the lesser of the two ends' limits.
func (c *Conn) MaxMessageSize() int { return c.messages.assembler.MaxSize }

// enterContext is like enter, unless ctx ends first.
func (c *Conn) enterContext(ctx context.Context, s *side) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c.mu.Lock()
	if !s.turn.take(&c.mu, ctx.Done()) {
		c.mu.Unlock()
		return ctx.Err()
	}
	s.waiter.setContext(ctx)
	return nil
}

func (c *Conn) leaveContext(s *side) {
	s.waiter.clearContext()
	c.leave(s)
}

// Send sends messages that are within MaxMessageSize, each whole or not at all, and
// returns how many.
func (c *Conn) Send(ctx context.Context, messages [][]byte) (sent int, err error) {
	if err := c.enterContext(ctx, &c.out.side); err != nil {
		return 0, err
	}
	defer c.leaveContext(&c.out.side)
	if len(messages) != 1 {
		defer c.flushBuffered()
		return c.sendBatch(messages)
	}
	if err := c.awaitRoom(message.PrefixSize + len(messages[0])); err != nil {
		return 0, err
	}
	if _, err := c.write(c.messages.prefixOf(messages[0]), messages[0]); err != nil {
		return 0, err
	}
	return 1, nil
}

// sendBatch writes each run of small messages as one part.
func (c *Conn) sendBatch(messages [][]byte) (sent int, err error) {
	scratch := stream.NewScratch()
	defer scratch.Release()
	for sent < len(messages) {
		next := messages[sent]
		if err := c.awaitRoom(message.PrefixSize + len(next)); err != nil {
			return sent, err
		}
		var prefix []byte
		body, count := message.Pack(scratch[:min(c.stream.Room(), packSize)], messages[sent:])
		if count == 0 {
			prefix, body, count = c.messages.prefixOf(next), next, 1
		}
		if _, err := c.writePart(prefix, body, sent+count == len(messages)); err != nil {
			return sent, err
		}
		sent += count
	}
	return sent, nil
}

// MessageBytes returns the room in f for a message of n bytes, at most FrameSize.
func (f Frame) MessageBytes(n int) []byte { return f.payload()[message.PrefixSize:][:n:n] }

// SendFrame is like Send for the message of n bytes in f. It takes f, unless it fails.
func (c *Conn) SendFrame(ctx context.Context, f Frame, n int) error {
	if err := c.enterContext(ctx, &c.out.side); err != nil {
		return err
	}
	defer c.leaveContext(&c.out.side)
	if err := c.awaitRoom(message.PrefixSize + n); err != nil {
		return err
	}
	message.PutPrefix(f.payload(), n)
	_, err := c.writeFrame(f, message.PrefixSize+n)
	return err
}

// awaitRoom waits until the window covers a whole message. From then on, sending it
// needs only the peer's library, and not its application.
func (c *Conn) awaitRoom(size int) error {
	out := &c.out
	for stalled := false; c.stream.Writable() && c.stream.Room() < size; stalled = true {
		if err := out.waiter.cancelled(); err != nil {
			return err
		}
		if !stalled {
			c.counters.WindowStalls++
			c.transmit() // the messages before it in a batch
			continue
		}
		out.needsRoom = size
		c.wait(&out.waiter)
		out.needsRoom = 0
	}
	return c.writeError()
}

// Receive waits for a message, and then calls deliver for each that has arrived whole, up
// to limit. deliver runs under the lock. Part of a message is kept for the next call.
func (c *Conn) Receive(ctx context.Context, limit int, deliver func(i int, m message.Buffer)) (n int, err error) {
	if err := c.enterContext(ctx, &c.in.side); err != nil {
		return 0, err
	}
	defer c.leaveContext(&c.in.side)
	assembler := &c.messages.assembler
	add := func(m message.Buffer) {
		deliver(n, m)
		n++
	}
	for n == 0 {
		err := c.awaitArrival(false)
		if err == io.EOF && assembler.Partial() {
			err = link.Violation("it closed in the middle of a message")
		}
		if err != nil {
			return 0, err
		}
		for n < limit && c.stream.Unread() > 0 {
			input := c.peek()
			taken := assembler.FeedSmall(input, limit-n, add)
			if taken > 0 {
				c.consume(taken)
				continue
			}
			taken, m, err := assembler.Feed(input)
			if err != nil {
				c.fail(err)
				if n > 0 {
					return n, nil
				}
				return 0, err
			}
			c.consume(taken)
			if m != (message.Buffer{}) {
				add(m)
			}
		}
		c.transmit()
	}
	return n, nil
}

func (c *Conn) controlArrived(payload []byte) error {
	revoked, answered, err := c.messages.windows.Arrived(payload)
	if err != nil {
		return err
	}
	if revoked == 0 && answered == 0 { // an unknown kind, which does no more than an empty frame
		return c.stream.EmptyArrived(floodClock())
	}
	if e := c.messages.closing[answered]; e != nil {
		c.wake(&e.waiter)
	}
	c.stream.Progressed()
	if revoked != 0 {
		for _, t := range c.transfers {
			if t.window == revoked {
				c.cancel(t, message.ErrWindowClosed)
			}
		}
	}
	return nil
}

func (c *Conn) sendControls() {
	windows := &c.messages.windows
	for due := windows.Due(); due != nil; due = windows.Due() {
		if _, ok := c.sendFrame(flagControl, due, nil); !ok {
			return
		}
		windows.Sent()
		c.stream.Progressed()
	}
}

// CheckWindows says why a call with ctx can neither expose nor read a window, or returns nil.
func (c *Conn) CheckWindows(ctx context.Context) error {
	if err := c.CheckRemote(c.cfg.TrustPeers); err != nil {
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
	}
	return cmp.Or(c.CheckOpen(), ctx.Err())
}

// ExposeWindow is Expose for a message connection, where the exposure has an id and
// is ended by Close.
func (c *Conn) ExposeWindow(ctx context.Context, b []byte) (*Exposure, error) {
	source, err := c.Memory().Source(b, c.cfg.TrustPeers)
	if err != nil {
		return nil, err
	}
	e, err := c.Expose(ctx, source)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	e.Window, err = c.messages.windows.Open()
	c.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, e.Revoke())
	}
	return e, nil
}

// Close asks the peer to stop reading, waits for at most the close timeout until it has,
// and then revokes the exposure. It is called once.
func (e *Exposure) Close() error {
	c := e.c
	ctx, cancel := context.WithTimeout(context.Background(), c.cfg.CloseTimeout)
	defer cancel()
	c.mu.Lock()
	m := c.messages
	m.windows.Revoke(e.Window)
	m.closing[e.Window] = e
	e.waiter.setContext(ctx)
	c.transmit()
	for m.windows.Closing(e.Window) && !c.failed() && ctx.Err() == nil {
		c.wait(&e.waiter)
	}
	e.waiter.clearContext()
	delete(m.closing, e.Window)
	e.reusable = e.reusable && !m.windows.Closing(e.Window) // a key that the peer holds on to must never come back
	// Without a window, only the end of the QP is sure to stop a READ in flight.
	if m.windows.Closing(e.Window) && e.window == nil {
		c.fail(link.Reset(fmt.Errorf("the peer did not let go of a window within %v", c.cfg.CloseTimeout)))
	}
	c.ensureWatched()
	c.mu.Unlock()
	return e.Revoke()
}
