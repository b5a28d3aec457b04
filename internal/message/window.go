package message

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/vector"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// The owner's side of transfers. Its library can serve any window. Where the device can too, the peer
// is sent keys, and has to let go of them before the window closes, or a late READ would end the path:
//
//	owner                          peer
//	Revoke(id)                 --> posts no more work for it, and waits for that in flight
//	ends the keys              <-- Revoked(id)

const (
	// MaxWindows is how many windows one end may have open on a connection.
	MaxWindows = 1 << 16
	// A window has a key for each segment, since a card binds no more than 2 GiB.
	segmentShift = 30
	keySize      = 12
	maxSegments  = (maxControl - 1 - 12) / keySize
	// revokeWait is how long a peer has to let go. After that the path ends, and the connection goes on.
	revokeWait = time.Second
)

// owning is part of a Conn, whose mu guards it.
type owning struct {
	windows  map[uint64]*Window
	lastID   uint64
	revoking map[uint64]struct{}
	// keyed is the last path on which a window has had keys. Any before it has been destroyed.
	keyed atomic.Pointer[rc.Path]
	// reads are the peer's requests that wait for the server, and writes those whose bytes are arriving.
	reads  fifo.Queue[*served]
	writes map[uint32]*served
	// serving says that the goroutine of serve runs, and current is the read that it is sending.
	serving bool
	current *served
	// stopCurrent ends the context in which it does that.
	stopCurrent context.CancelFunc
}

// A Window is memory that the peer can reach.
type Window struct {
	c        *Conn
	id       uint64
	mem      []byte
	writable bool

	// keying is held to make or end exposures, and guards those, their path and inUse.
	keying    sync.Mutex
	exposures []*rc.Exposure
	keyed     *rc.Path
	inUse     error
	// The Conn's mu guards these. tried is the path on which it last tried to get keys.
	closed bool
	tried  *rc.Path
}

// ID returns the number by which the peer knows the window.
func (w *Window) ID() uint64 { return w.id }

// Expose opens a window on mem, which is not empty.
func (c *Conn) Expose(ctx context.Context, mem []byte, writable bool) (*Window, error) {
	c.mu.Lock()
	err := cmp.Or(c.outputError(), ctx.Err())
	if err == nil && len(c.windows) == MaxWindows {
		err = fmt.Errorf("the connection has %d windows open; close some, or expose larger ranges", MaxWindows)
	}
	if err != nil {
		c.mu.Unlock()
		return nil, err
	}
	if c.windows == nil {
		c.windows, c.revoking = map[uint64]*Window{}, map[uint64]struct{}{}
	}
	c.lastID++
	w := &Window{c: c, id: c.lastID, mem: mem, writable: writable, tried: c.devicePath()}
	c.windows[w.id] = w
	c.startServing()
	p := w.tried
	c.mu.Unlock()
	if p != nil {
		w.makeKeys(ctx, p)
	}
	return w, nil
}

// devicePath returns the path if its device may take part in transfers, or nil.
func (c *Conn) devicePath() *rc.Path {
	if p, ok := c.stream.Path().(*rc.Path); ok && p.CheckRemote(c.TrustPeers) == nil {
		return p
	}
	return nil
}

// makeKeys gives up quietly: without keys, the library serves the window.
func (w *Window) makeKeys(ctx context.Context, p *rc.Path) {
	c := w.c
	w.keying.Lock()
	defer w.keying.Unlock()
	c.mu.Lock()
	stale := w.closed || w.tried != p
	c.mu.Unlock()
	if stale || len(w.mem)>>segmentShift >= maxSegments {
		return
	}
	w.endKeys(true)
	if !c.keyOn(p) {
		return
	}
	w.keyed = p
	var keys []byte
	for segment := range slices.Chunk(w.mem, 1<<segmentShift) {
		source, err := p.Memory().Source(segment, w.writable, c.TrustPeers)
		var e *rc.Exposure
		if err == nil {
			e, err = p.Expose(ctx, source, w.writable)
		}
		if err != nil {
			w.endKeys(true)
			return
		}
		w.exposures = append(w.exposures, e)
		keys = le.AppendUint32(le.AppendUint64(keys, e.Addr), e.Key)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// They go ahead of any message that names the window.
	c.post(append(le.AppendUint32(le.AppendUint64(c.control(ctlKeys), w.id), p.Epoch()), keys...))
}

// keyOn makes p the path that a fence waits for, and reports false if it has ended.
func (c *Conn) keyOn(p *rc.Path) bool {
	for {
		old := c.keyed.Load()
		if p.Err() != nil {
			return false
		}
		if old != p && old != nil {
			_ = old.AwaitTeardown() // the Close of its windows reports that
		}
		if c.keyed.CompareAndSwap(old, p) {
			return true
		}
	}
}

var errHeldOn = fmt.Errorf("the peer did not let go of a window within %v", revokeWait)

// endKeys needs keying. idle says that the peer does not use them any more.
func (w *Window) endKeys(idle bool) {
	for _, e := range w.exposures {
		if idle {
			w.inUse = cmp.Or(w.inUse, e.Revoke())
		} else {
			w.inUse = cmp.Or(w.inUse, e.Seize(errHeldOn))
		}
	}
	w.exposures = nil
}

// Close returns when nothing touches the memory. It fails only with remote.ErrStillInUse.
func (w *Window) Close() error {
	c := w.c
	c.mu.Lock()
	w.closed = true
	delete(c.windows, w.id)
	c.stopServing(w)
	c.mu.Unlock()

	w.keying.Lock()
	defer w.keying.Unlock()
	p := w.keyed
	if p == nil {
		return w.inUse
	}
	w.keyed = nil
	ctx, cancel := context.WithTimeout(context.Background(), min(c.CloseTimeout, revokeWait))
	defer cancel()
	c.mu.Lock()
	var err error
	c.post(le.AppendUint64(c.control(ctlRevoke), w.id)) // the peer keeps even the keys of a lost path until then
	if p.Err() == nil && len(w.exposures) > 0 {
		c.revoking[w.id] = struct{}{}
		err = c.await(ctx, func() bool {
			_, waiting := c.revoking[w.id]
			return !waiting || p.Err() != nil
		})
		delete(c.revoking, w.id)
	}
	c.mu.Unlock()
	w.endKeys(err == nil)
	return w.inUse
}

func (c *Conn) closeWindows() {
	c.mu.Lock()
	windows := slices.Collect(maps.Values(c.windows))
	c.mu.Unlock()
	for _, w := range windows {
		_ = w.Close() // its owner learns of a failure from its own call
	}
}

// A served transfer is one request of the peer's. Its target is the memory, for a read too.
type served struct {
	target
	tag     uint32
	windows []*Window
	// array is that of bufs.
	array [][]byte
}

var serveds = sync.Pool{New: func() any { return new(served) }}

func (s *served) recycle() {
	clear(s.array)
	clear(s.windows)
	*s = served{array: s.array[:0], windows: s.windows[:0]}
	serveds.Put(s)
}

// stopServing ends the transfers that use w. It needs mu.
func (c *Conn) stopServing(w *Window) {
	for i := range c.reads.Len() {
		if s := *c.reads.At(i); slices.Contains(s.windows, w) {
			s.err = ErrWindowClosed
		}
	}
	for _, s := range c.writes {
		if s.err == nil && slices.Contains(s.windows, w) {
			s.err = ErrWindowClosed
		}
	}
	for {
		reading, filling := c.current != nil && slices.Contains(c.current.windows, w), c.in.target
		switch {
		case reading:
			c.current.err = ErrWindowClosed
			c.stopCurrent()
			c.out.hook.interrupt()
		case filling != nil && filling.filling && filling.request != nil && slices.Contains(filling.request.windows, w):
			c.in.hook.interrupt()
		default:
			return
		}
		c.sleep(context.Background())
	}
}

// requestArrived checks all ranges before any is served.
func (c *Conn) requestArrived(writes bool, tag uint32, ranges []byte) error {
	if c.reads.Len()+len(c.writes) >= maxRequests || c.writes[tag] != nil || len(ranges)%rangeSize != 0 {
		return wire.Violation(fmt.Sprintf("it has more than %d transfers under way, or sent one that is malformed", maxRequests))
	}
	s := serveds.Get().(*served)
	s.tag, s.request = tag, s
	p := c.devicePath()
	var w *Window
	for ; len(ranges) > 0; ranges = ranges[rangeSize:] {
		id, offset, size := le.Uint64(ranges), le.Uint64(ranges[8:]), uint64(le.Uint32(ranges[16:]))
		s.left += int64(size)
		if w == nil || w.id != id {
			w = c.windows[id]
			if w != nil {
				s.windows = append(s.windows, w)
			}
		}
		switch {
		case w == nil:
			s.err = ErrWindowClosed
		case offset > uint64(len(w.mem)) || size > uint64(len(w.mem))-offset || writes && !w.writable:
			s.err = errRange
		default:
			s.array = append(s.array, w.mem[offset:][:size])
			if p != nil && w.tried != p {
				w.tried = p
				go w.makeKeys(context.Background(), p)
			}
		}
	}
	s.bufs = vector.Skip(s.array, 0)
	if !writes {
		c.reads.Push(s)
		c.startServing()
		return nil
	}
	if s.left == 0 {
		c.endWrite(s)
		return nil
	}
	if c.writes == nil {
		c.writes = map[uint32]*served{}
	}
	c.writes[tag] = s
	return nil
}

// outlive waits for the end of a QP that the peer has lost. A WRITE that is still on its way there
// could otherwise land after a later message, or on top of a later write.
func (c *Conn) outlive(epoch uint32) {
	p := c.keyed.Load()
	if p == nil || p.Epoch() != epoch {
		return
	}
	c.reading = true
	c.mu.Unlock()
	p.Fail(path.ErrPeerLeft)
	_ = p.AwaitTeardown() // the Close of its windows reports that
	c.mu.Lock()
	c.reading = false
}

func (c *Conn) endWrite(s *served) {
	delete(c.writes, s.tag)
	if c.serving && c.current == nil && c.reads.Len() == 0 { // it answers as for a read of nothing, with no further goroutine
		clear(s.windows)
		s.bufs, s.windows = nil, s.windows[:0]
		c.reads.Push(s)
	} else {
		c.postDone(s)
	}
}

func (c *Conn) postDone(s *served) {
	c.post(append(le.AppendUint32(c.control(ctlDone), s.tag), statusOf(s.err)))
	s.recycle()
}

// startServing has frames handled from now on, whether or not the program calls. It needs mu.
func (c *Conn) startServing() {
	if !c.serving {
		c.serving = true
		go c.serve()
	}
}

// serve leaves the reader's role to others while it sends, so two ends that serve each other go on.
func (c *Conn) serve() {
	c.mu.Lock()
	defer c.mu.Unlock()
	ctx, cancel := context.WithCancel(context.Background())
	defer func() { cancel() }()
	done := append(le.AppendUint32(nil, prefix(kindControl, 1+controlSizes[ctlDone])), ctlDone)
	done = slices.Grow(done, controlSizes[ctlDone])
	for c.await(context.Background(), func() bool { return c.reads.Len() > 0 }) == nil {
		s := c.reads.Pop()
		if s.err == nil {
			if ctx.Err() != nil {
				ctx, cancel = context.WithCancel(context.Background())
			}
			c.current, c.stopCurrent = s, cancel
			c.mu.Unlock()
			_, err := c.sendBytes(ctx, kindReadData, s.tag, nil, s.bufs, append(le.AppendUint32(done, s.tag), statusOK))
			c.mu.Lock()
			c.current, s.err = nil, cmp.Or(s.err, err)
			c.wake()
			if err == nil {
				s.recycle()
				continue
			}
		}
		c.postDone(s)
	}
}
