package stream

import (
	"bytes"
	"errors"
	"io"
	"math"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A coding says what the input of TCP is. Each leads to framed, which is final:
//
//	raw --(the mark, after Introduce)--> framed
//	unsure --(a greeting)--> framed        unsure --(anything else)--> raw
//	seeking --(the marker)--> framed
type coding uint8

const (
	raw coding = iota
	unsure
	seeking
	framed
)

// greetingWait is how long bytes that could be the start of a greeting wait for the rest.
const greetingWait = time.Second

// takeRaw is take for input that is not framed yet.
func (c *Conn) takeRaw(p []byte, wait bool) (n int, err error) {
	r, buffered := &c.in, c.sock.Buffered()
	ready := len(buffered)
	switch r.coding {
	case unsure:
		if ready > 0 {
			return 0, c.takeGreeting(wait)
		}
	case seeking:
		if err := wire.CheckAnswer(buffered); err != nil && r.offset == 0 {
			return 0, c.failInput(err)
		}
		var found bool
		ready, found = beforeMarker(buffered, r.marker)
		if found && ready == 0 {
			c.sock.Discard(len(r.marker))
			r.frame()
			return 0, errAgain
		}
		if r.end != nil {
			ready = len(buffered)
		}
	}

	switch {
	case ready > 0 && len(p) == 0:
		return 0, errInput
	case ready > 0:
		return c.sock.Read(p[:min(len(p), ready)], false)
	case r.end != nil:
		return 0, c.failInput(r.end)
	case r.coding != raw || len(p) == 0:
		return 0, c.fill(wait)
	}
	n, err = c.sock.ReadVector(p, r.more, math.MaxInt, wait)
	if err != nil {
		err = c.readFailed(err)
	}
	return n, err
}

func (r *reader) frame() { r.coding, r.at = framed, r.offset }

// fill returns errAgain unless it has found nothing.
func (c *Conn) fill(wait bool) error {
	more, err := c.sock.Fill(wait)
	switch {
	case err != nil:
		return c.readFailed(err)
	case more:
		return errAgain
	}
	return nil
}

func (c *Conn) readFailed(err error) error {
	if !errors.Is(err, socket.ErrMark) {
		return c.inputFailed(err)
	}
	// Bytes that could have begun a greeting are the program's after all.
	r, held := &c.in, c.sock.Buffered()
	r.ahead, r.offset = append(r.ahead, held...), r.offset+uint64(len(held))
	c.sock.Discard(len(held))
	r.frame()
	c.unsure.Store(false)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.chores.invitedUntil, c.chores.marked = 0, true
	return errAgain
}

// beforeMarker returns how many bytes at the start of b are sure to come before the marker. The
// listener sees to it that something follows bytes that only look like the marker's start.
func beforeMarker(b []byte, marker wire.Digest) (n int, found bool) {
	if i := bytes.Index(b, marker[:]); i >= 0 {
		return i, true
	}
	n = max(0, len(b)-len(marker)+1)
	for !bytes.HasPrefix(marker[:], b[n:]) {
		n++
	}
	return n, false
}

// takeGreeting looks at a client's first bytes.
func (c *Conn) takeGreeting(wait bool) error {
	r := &c.in
	g, size, err := wire.ParseGreeting(c.sock.Buffered())
	for d, start := time.Duration(0), time.Now(); size == 0 && err == nil; {
		if fillErr := c.fill(false); r.coding == framed {
			return fillErr
		} else if r.end != nil || time.Since(start) > greetingWait {
			err = wire.ErrNoGreeting
			break
		} else if fillErr == nil && (!wait || r.news.Load()&(newsClosed|newsExpired|newsShut) != 0) {
			return errIf(wait, errAgain)
		} else if fillErr == nil {
			d = pause(d)
		}
		g, size, err = wire.ParseGreeting(c.sock.Buffered())
	}
	defer c.unsure.Store(false)
	if errors.Is(err, wire.ErrNoGreeting) {
		r.coding = raw
		_ = c.watchFor(forDialer, false) // which can fail only to start a watch
		return errAgain
	}
	if err == nil {
		c.sock.Discard(size)
		r.frame()
		c.greeted(g.Secret)
		err = c.observer.Greeted(g)
	}
	if err != nil {
		// A program closes as soon as its Read has failed, and the answer must be ahead of that.
		if c.out.mu.TryLock() {
			c.refuse()
		} else {
			go func() {
				c.out.mu.Lock()
				c.refuse()
			}()
		}
		return c.failInput(err)
	}
	return errAgain
}

func errIf(condition bool, err error) error {
	if condition {
		return err
	}
	return nil
}

// takeRecord takes one step among the records: a header, or bytes that the path has brought too.
func (c *Conn) takeRecord(wait bool) error {
	r, b := &c.in, c.sock.Buffered()
	if r.left > 0 && len(b) > 0 {
		n := int(min(uint64(min(r.left, len(b))), r.offset-r.at))
		c.sock.Discard(n)
		r.at, r.left = r.at+uint64(n), r.left-n
		return errAgain
	}
	if r.left == 0 && len(b) >= wire.HeaderSize {
		h, err := wire.ParseHeader(b)
		size := wire.HeaderSize
		if h.Kind != wire.Data && h.Kind != wire.Replay {
			size += h.Size
		}
		if err == nil && size <= len(b) {
			err = c.recordArrived(h, b[wire.HeaderSize:size])
			c.sock.Discard(size)
		}
		if err != nil {
			return c.failInput(err)
		}
		if size <= len(b) {
			return errAgain
		}
	}
	if !r.onPath() {
		c.dropDonePath() // the last record may have brought all that it still held
	}
	err := c.fill(wait)
	r.input = err != nil
	if !r.input && r.onPath() && (r.path != nil || r.at > r.offset) {
		return errAgain // to look at the path
	}
	return err
}

func (c *Conn) recordArrived(h wire.Header, payload []byte) error {
	r := &c.in
	switch h.Kind {
	case wire.Data, wire.Replay:
		if h.Offset < r.at || h.Offset > r.at && !r.moved {
			return wire.Violation("its bytes on TCP do not join on")
		}
		r.at, r.left, r.moved, r.replay = h.Offset, h.Size, false, h.Kind == wire.Replay
		c.dropDonePath()
		if r.at <= r.offset {
			return c.watchFor(forRecords, false)
		}
	case wire.Moved:
		c.tendInput() // the path may be newer than this call
		if h.Offset != r.at || r.moved || r.traits.Patience == 0 {
			return wire.Violation("it moved to a fast path that it does not have")
		}
		r.moved, r.instant = true, r.traits.Instant
		c.watchRecords()
	case wire.Ask:
		c.observer.Asked()
	case wire.Offered:
		offer, err := wire.ParseOffer(payload)
		if err != nil {
			return err
		}
		r.offered = r.offered || offer.Final()
		c.observer.Offered(offer)
	}
	return nil
}

// takeData is take for the bytes of a Data or a Replay record.
func (c *Conn) takeData(p []byte, wait bool) (n int, err error) {
	r, buffered := &c.in, len(c.sock.Buffered())
	switch {
	case r.end == io.EOF && r.replay && r.at+uint64(r.left) > r.offset:
		return 0, c.failInput(errNoLastWord)
	case r.end != nil:
		return 0, c.failInput(r.end)
	case buffered > 0 && len(p) == 0:
		return 0, errInput
	case buffered == 0 && (r.left < socket.BufferSize/4 || len(p) < socket.BufferSize/4 && len(r.more) == 0):
		return 0, c.fill(wait) // which brings the next header too
	}
	n, err = c.sock.ReadVector(p[:min(len(p), r.left)], r.more, r.left, wait)
	if err != nil {
		return 0, c.readFailed(err)
	}
	r.at, r.left = r.at+uint64(n), r.left-n
	return n, nil
}

// maxAhead is how many of the program's bytes are read to reach a record behind them.
const maxAhead = 64 << 10

// Pump handles the records that have arrived, unless a Read is under way, which does that.
func (c *Conn) Pump() {
	if c.in.mu.TryLock() {
		defer c.in.mu.Unlock()
		c.readAhead()
	}
}

// takeLateRecords comes before bytes are left to TCP. A record can arrive after the Read that took its
// bytes from the path. If it were still unread at an exit, the kernel would drop what it has not sent.
func (c *Conn) takeLateRecords() {
	if c.in.news.Load()&newsInput != 0 {
		c.Pump()
	}
}

func (c *Conn) readAhead() {
	if r := &c.in; r.news.Load()&newsClosed == 0 {
		c.tendInput()
		// Only a dialer that has greeted or been introduced sends records.
		for steps := 0; steps < maxSteps && r.coding == unsure && c.step(); steps++ {
		}
		if r.coding != raw || c.expectsMark() {
			c.readAheadTo(maxAhead)
		}
	}
}

// maxSteps bounds the work that a peer can cause outside the program's own calls.
const maxSteps = 1 << 12

func (c *Conn) step() bool {
	_, err := c.take(nil, false)
	return err == errAgain //nolint:errorlint // it is never wrapped
}

// readAheadTo handles records, and reads the program's bytes until it has at least limit.
func (c *Conn) readAheadTo(limit int) {
	r := &c.in
	c.tendInput()
	r.input = true
	for steps := 0; steps < maxSteps && len(r.ahead) < limit; steps++ {
		switch _, err := c.take(nil, false); err {
		case errAgain: //nolint:errorlint // neither is ever wrapped
		case errInput:
			if r.moved && limit == maxAhead { // no record is behind these
				return
			}
			r.ahead = slices.Grow(r.ahead, 4<<10)
			n, _ := c.take(r.ahead[len(r.ahead):cap(r.ahead)], false)
			r.ahead = r.ahead[:len(r.ahead)+n]
		default:
			return
		}
	}
}
