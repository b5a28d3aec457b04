package stream

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// This file has what a writer does besides carrying the program's bytes.

const (
	// A mark waits for at most markWait for the socket to drain, and then not again for markPause.
	markWait  = 10 * time.Millisecond
	markPause = 100 * time.Millisecond
	// replayWait is the time between two looks of releaseReplay.
	replayWait = 10 * time.Millisecond
)

var (
	trimClock = coarse.New(500 * time.Millisecond)
	beatClock = coarse.New(time.Second)
)

// chores are what others have left for the writer. The Conn's mu guards them.
type chores struct {
	// offer and ask are records to send. offered says that an offer has gone, and asked that ask has ever been set.
	offer               *wire.Offer
	ask, offered, asked bool
	// urgent says that they must not wait for the program's next Write.
	urgent bool
	beat   bool
	// greeted says that raw output ends with the marker, and not with a mark.
	greeted bool
	// expecting says that the peer's raw output ends with a mark, and marked that it has come.
	// Close waits for it until invitedUntil, by poller.Now, if the peer has been told to send it at once.
	expecting, marked bool
	invitedUntil      time.Duration
}

// tendOutput acts on the news that do not stay. writing says that the program's bytes follow.
func (c *Conn) tendOutput(writing bool) {
	w := &c.out
	news := w.news.And(^uint32(newsPath | newsTrim | newsImpatient))
	if news&newsPath != 0 {
		c.takeUp(&w.side)
		w.direct, _ = w.path.(path.Direct)
		if w.path != nil && w.path.Err() != nil {
			idle := len(w.pending) == 0 && !writing
			if c.leavePath() && idle && len(w.pending) > 0 && errors.Is(w.path.Err(), path.ErrPeerLeft) {
				w.held = len(w.pending)
				go c.releaseReplay()
			}
			c.dropOutputPath()
		} else if w.path != nil {
			w.news.Or(newsBeat)
		}
	}
	if news&newsTrim != 0 && w.path != nil {
		w.trimming = w.path.Trim()
		if w.trimming {
			w.trim.Start(trimClock)
		}
	}
	if news&newsChores != 0 && w.owed == 0 {
		c.doChores(writing)
	}
	if news&newsBeat != 0 && writing && w.owed == 0 {
		c.sendBeat()
	}
	if len(w.pending) > 0 && (w.moved || !writing) {
		c.flushSoon()
	}
}

// releaseReplay sends bytes that a peer which has left the path lacks only if its device has failed.
// It may as well have exited, and a record would then reset what its kernel has still to send. So
// they wait until TCP has been quiet for a moment, or else for the next Write or a close.
func (c *Conn) releaseReplay() {
	for quiet := 0; quiet < 2; {
		time.Sleep(replayWait)
		if c.sock.HungUp() {
			return
		}
		quiet++
		if !c.sock.Idle() {
			quiet = 0
		}
	}
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	w.held = 0
	c.flushSoon()
}

func (c *Conn) dropOutputPath() {
	w := &c.out
	w.trim.Stop()
	w.beat.Stop()
	w.trimming, w.direct = false, nil
	w.path.StopWriting()
	c.letGo(&w.side)
}

func (c *Conn) startTrim() {
	w := &c.out
	if w.trim.Func == nil {
		w.trim.Func = func() {
			w.news.Or(newsTrim)
			go w.tend(newsTrim, func() { c.tendOutput(false) })
		}
	}
	w.trimming = true
	w.trim.Start(trimClock)
}

// sendBeat puts a record on TCP about once a second while the program writes, for a proxy that
// would otherwise take the connection for idle.
func (c *Conn) sendBeat() {
	w := &c.out
	w.news.And(^uint32(newsBeat))
	c.mu.Lock()
	wanted := c.chores.beat
	c.mu.Unlock()
	if !wanted || w.path == nil {
		return
	}
	if w.moved && len(w.pending) == 0 {
		w.pending = wire.Header{Kind: wire.Beat}.Append(w.pending)
	}
	if w.beat.Func == nil {
		w.beat.Func = func() { w.news.Or(newsBeat) }
	}
	w.beat.Start(beatClock)
}

func (c *Conn) doChores(writing bool) {
	w := &c.out
	c.mu.Lock()
	due := c.chores
	// A dialer holds back bytes that look like the marker's start until it sees what follows.
	if due.greeted && !w.framed && !due.urgent {
		held, _ := beforeMarker(w.tail, c.secret.Marker())
		due.urgent = held < len(w.tail)
	}
	c.mu.Unlock()
	if !w.finished && (!writing && !due.urgent || !c.frameOutput(mayPark)) {
		return
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	w.news.And(^uint32(newsChores))
	due = c.chores
	c.chores.offer, c.chores.ask, c.chores.urgent = nil, false, false
	if due.ask && !w.finished {
		w.pending = wire.Header{Kind: wire.Ask}.Append(w.pending)
	}
	if due.offer != nil && !w.finished {
		offer := due.offer.Append(make([]byte, 0, wire.MaxOfferSize))
		w.pending = append(wire.Header{Kind: wire.Offered, Size: len(offer)}.Append(w.pending), offer...)
		_ = c.setWatch(forDialer, false) // which can fail only to start a watch
		c.chores.offered = true
	}
}

// frameOutput ends the raw part of TCP's output, and reports false if that cannot be done now.
func (c *Conn) frameOutput(how patience) bool {
	w := &c.out
	if w.framed {
		return true
	}
	c.mu.Lock()
	greeted, secret := c.chores.greeted, c.secret
	c.mu.Unlock()
	if greeted {
		marker := secret.Marker()
		w.pending, w.framed, w.tail = append(w.pending, marker[:]...), true, nil
		w.vital = len(w.pending)
		return true
	}
	start := poller.Now()
	if start < w.markAfter {
		return false
	}
	for d := time.Duration(0); !c.sock.Drained(); d = pause(d) {
		if how != mayPark {
			return false
		}
		if poller.Now()-start > markWait {
			w.markAfter = poller.Now() + markPause
			return false
		}
	}
	w.framed = c.sock.Mark() == nil // or the next write finds what is wrong
	return w.framed
}

// noteTail keeps the end of the first n bytes of bufs.
func (w *writer) noteTail(bufs [][]byte, n int) {
	const size = len(wire.Digest{})
	for _, b := range bufs {
		b = b[:min(len(b), n)]
		n -= len(b)
		w.tail = append(w.tail, b[max(0, len(b)-size):]...)
		w.tail = w.tail[:copy(w.tail, w.tail[max(0, len(w.tail)-size):])]
	}
}

// assign leaves the writer a chore. The caller holds mu.
func (c *Conn) assign(urgent bool) {
	c.out.news.Or(newsChores)
	if urgent {
		c.chores.urgent = true
		go c.tendChores()
	}
}

func (c *Conn) tendChores() { c.out.tend(newsChores, func() { c.tendOutput(false) }) }

// manage needs mu.
func (c *Conn) manage() {
	if !c.managed {
		c.managed = true
		c.timeDeadline(&c.in.side)
		c.timeDeadline(&c.out.side)
	}
}

// Greet begins a connection of the network "sluice". It comes before any Read or Write. The greeting
// must not wait to share their packet: a server may have written and closed by then, and would reset.
func (c *Conn) Greet(g wire.Greeting) error {
	r, w := &c.in, &c.out
	r.mu.Lock()
	r.coding, r.marker = seeking, g.Secret.Marker()
	r.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	c.mu.Lock()
	c.manage()
	c.secret, c.introduced, c.chores.greeted = g.Secret, true, true
	c.mu.Unlock()
	w.framed, w.pending = true, g.Append(w.pending)
	return c.flush(true)
}

// ExpectGreeting is the other end of Greet, for a client that may be plain. It comes before c is shared.
func (c *Conn) ExpectGreeting() {
	c.in.coding, c.managed = unsure, true
	c.unsure.Store(true)
}

// WatchForDialer has a greeting and an Ask handled although the program does not read, until an
// offer has gone or the client has proved plain.
func (c *Conn) WatchForDialer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if (c.unsure.Load() && !c.introduced || c.chores.greeted) && !c.chores.offered {
		_ = c.setWatch(forDialer, true) // or else they wait for a Read
	}
}

func (c *Conn) greeted(secret wire.Secret) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.secret, c.introduced, c.chores.greeted = secret, true, true
	c.assign(false)
	if c.out.wroteRaw.Load() {
		go c.tendChores()
	}
}

// refuse answers a greeting that cannot be taken. It needs the writer's lock, and gives that up.
func (c *Conn) refuse() {
	w := &c.out
	defer w.mu.Unlock()
	if w.offset == 0 {
		w.pending = wire.Refusal()
		_ = c.flush(false) // the dialer may be gone
		c.tell(&w.side, newsShut)
		_ = c.sock.TCP.CloseWrite()
	} else {
		go c.Abort()
	}
	w.finished = true
}

// ErrPinned says that a connection stays plain TCP.
var ErrPinned = errors.New("the program has the connection's socket, or has closed it")

// Introduce gives a connection whose ends have not greeted its secret. The peer may send its mark
// once it has been told so. Only the first secret counts, so that a false claim which comes
// between a true one and its mark cannot profit by that mark.
func (c *Conn) Introduce(secret wire.Secret) error {
	c.Pump() // a greeting may be waiting
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed || c.pinned:
		return ErrPinned
	case c.introduced && !wire.Digest(c.secret).Equal(wire.Digest(secret)):
		return errors.New("another dialer has claimed the connection")
	case c.introduced:
		return nil
	}
	c.manage()
	c.secret, c.introduced, c.chores.expecting = secret, true, true
	_ = c.setWatch(forDialer, false) // which can fail only to start a watch
	return c.sock.ExpectMark()
}

// Secret returns the connection's, and whether it came in a greeting. ok is false if it has none.
func (c *Conn) Secret() (secret wire.Secret, greeted, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.secret, c.chores.greeted, c.introduced
}

// Unsure reports whether the client may yet greet.
func (c *Conn) Unsure() bool { return c.unsure.Load() }

// Pin keeps the connection plain TCP for good, and reports false if it is too late for that.
func (c *Conn) Pin() bool {
	var plain bool // the client of a listener that expects greetings
	if r := &c.in; r.mu.TryLock() {
		defer r.mu.Unlock()
		c.readAhead()
		plain = r.coding == raw && len(c.sock.Buffered())+len(r.ahead) == 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pinned = c.pinned || !c.managed || plain && !c.introduced
	return c.pinned
}

// Pinned reports whether Pin has succeeded.
func (c *Conn) Pinned() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pinned
}

func (c *Conn) expectsMark() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.chores.expecting
}

// SendMark ends the raw output at once, for a listener that is in AwaitMark.
func (c *Conn) SendMark() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.assign(true)
}

// AwaitMark calls invite, which has the peer call SendMark, and waits for that mark. Only the
// owner of the other socket can send one, whatever bytes it can be made to send.
func (c *Conn) AwaitMark(ctx context.Context, invite func() error) error {
	c.mu.Lock()
	c.chores.invitedUntil = poller.Now() + invitedWait
	c.mu.Unlock()
	if err := invite(); err != nil {
		return err
	}
	return c.Await(ctx, func() bool {
		arrived := c.sock.MarkArrived()
		c.mu.Lock()
		defer c.mu.Unlock()
		return arrived || c.chores.marked
	})
}

// ErrEnded says that what was awaited cannot come any more.
var ErrEnded = errors.New("the peer has closed the connection")

// Await handles records until done, although the program may not be reading.
func (c *Conn) Await(ctx context.Context, done func() bool) error {
	for d := time.Duration(0); ; d = pause(d) {
		hungUp := c.sock.HungUp()
		c.Pump()
		switch {
		case done():
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case hungUp && d > 0:
			return c.whyEnded()
		}
	}
}

func (c *Conn) whyEnded() error {
	r := &c.in
	if r.mu.TryLock() {
		defer r.mu.Unlock()
		if r.err != nil && r.err != io.EOF {
			return r.err
		}
	}
	return ErrEnded
}

// Ask asks the listener for an offer.
func (c *Conn) Ask() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.chores.ask, c.chores.asked = true, true
	c.assign(true)
}

// Offer has an offer, which must not change, go with the program's next Write.
func (c *Conn) Offer(offer *wire.Offer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.chores.offer = offer
	c.assign(false)
}

// Answer is for a dialer that has asked. It sends an offer that is waiting by itself, once all of the
// dialer's bytes have arrived, since one that has closed meanwhile would answer with a reset.
func (c *Conn) Answer(ctx context.Context) {
	if c.Await(ctx, func() bool { return c.out.news.Load()&newsChores == 0 || c.sock.Idle() }) == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.chores.offer != nil {
			c.assign(true)
		}
	}
}
