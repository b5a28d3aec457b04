package stream

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A world is a real writer and a real reader, between which nothing moves by itself. Its path is a
// model, and its TCP a queue of records between two Unix sockets, which deliver at once.
type world struct {
	a, b    *end
	in, out int
	queue   [][]byte
	lane    *lane
	// kinds says of each path still to come whether it is Instant.
	kinds          []bool
	closed, exited bool
	// doubt says that an exit may end in a reset, as it may where a path is not Instant.
	doubt  bool
	result error
}

// A lane is one direction of a path, with room for two frames of one byte.
type lane struct {
	instant bool
	// offsets has one for each frame, and endAt is the number of the frame that End has sent.
	offsets []uint64
	endAt   int
	// These count frames.
	arrived, confirmed, consumed, passedOn int
	// prompt has the next End delivered and confirmed.
	prompt                     bool
	writerFailed, readerFailed bool
}

// A laneEnd is a path.Path that only writes, or only reads.
type laneEnd struct {
	*lane
	reads bool
	bell  poller.Bell
}

func (*laneEnd) Start(func())            {}
func (*laneEnd) Arm(path.Want)           {}
func (*laneEnd) StopReading()            {}
func (*laneEnd) StopWriting()            {}
func (*laneEnd) Fail(error)              {}
func (*laneEnd) Trim() bool              { return false }
func (*laneEnd) Counters() path.Counters { return path.Counters{} }
func (e *laneEnd) Bell() *poller.Bell    { return &e.bell }
func (e *laneEnd) Traits() path.Traits   { return path.Traits{Instant: e.instant, Patience: 1} }

func (e *laneEnd) Err() error {
	return errIf(e.reads && e.readerFailed || !e.reads && e.writerFailed, errGivenUp)
}

func (e *laneEnd) Ready(want path.Want, offset uint64) bool {
	switch sent := len(e.offsets); {
	case want == path.Input:
		return e.frameAt(offset) || e.done()
	case e.writerFailed:
		return false
	case want == path.Room:
		return sent-e.consumed < 2
	case want == path.Open:
		return e.consumed == sent && e.confirmed == sent
	}
	return want == path.Settled || e.confirmed == len(e.offsets)
}

func (e *laneEnd) frameAt(offset uint64) bool {
	for e.reads && e.consumed < e.arrived && e.offsets[e.consumed] < offset {
		e.consumed++
	}
	return e.reads && e.consumed < e.arrived && e.offsets[e.consumed] == offset
}

// done is true of a ring only once its writer has stopped too.
func (e *laneEnd) done() bool {
	return e.Err() != nil && (!e.reads || e.consumed == e.arrived && (e.writerFailed || !e.instant))
}

func (e *laneEnd) Read(p []byte, offset uint64) (n int, err error) {
	for ; e.frameAt(offset+uint64(n)) && e.consumed != e.endAt && n < len(p); n++ {
		p[n] = content()[int(offset)+n]
		e.consumed++
	}
	switch {
	case n > 0:
	case e.frameAt(offset) && e.consumed == e.endAt:
		err = io.EOF
	case e.done():
		err = path.ErrDone
	}
	return n, err
}

func (e *laneEnd) Unread() int {
	if !e.reads || e.consumed == e.endAt {
		return 0
	}
	return min(1, e.arrived-e.consumed)
}

func (e *laneEnd) Write(_ [][]byte, offset uint64) (int, bool) {
	if !e.Ready(path.Room, 0) {
		return 0, true
	}
	if e.offsets = append(e.offsets, offset); e.instant || e.prompt && !e.readerFailed {
		e.arrived, e.confirmed = len(e.offsets), len(e.offsets)
	}
	return 1, true
}

func (e *laneEnd) End(offset uint64) bool {
	n, _ := e.Write(nil, offset)
	if n > 0 {
		e.endAt = len(e.offsets) - 1
	}
	return n > 0
}

func (e *laneEnd) Leave() (again []byte, confirmed bool) {
	if e.reads || e.instant {
		return nil, true
	}
	first := e.confirmed
	if e.writerFailed {
		first = e.consumed
	}
	for i := max(first, e.passedOn); i < len(e.offsets) && i != e.endAt; i++ {
		again = append(again, content()[e.offsets[i]])
	}
	e.passedOn = len(e.offsets)
	return again, e.confirmed == len(e.offsets)
}

// tapped returns an end whose peer is a descriptor.
func tapped(t *testing.T) (e *end, tap int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	must(t, err)
	file := os.NewFile(uintptr(fds[0]), "tapped")
	defer file.Close()
	c, err := net.FileConn(file)
	must(t, err)
	return newEnd(t, (*net.TCPConn)(c.(*net.UnixConn)), poller.Never), fds[1]
}

func newWorld(t *testing.T, kinds []bool) *world {
	w := &world{kinds: kinds, doubt: slices.Contains(kinds, false)}
	w.a, w.in = tapped(t)
	w.b, w.out = tapped(t)
	w.a.out.framed, w.a.managed = true, true
	w.b.in.coding, w.b.managed = framed, true
	w.a.out.trim.Func = func() {} // or the clock would move the writer
	w.join()
	return w
}

func (w *world) end() {
	w.a.exit()
	w.b.exit()
	_ = errors.Join(unix.Close(w.in), unix.Close(w.out))
}

func (w *world) join() {
	w.lane, w.kinds = &lane{instant: w.kinds[0], endAt: -1}, w.kinds[1:]
	for _, e := range []*end{w.a, w.b} {
		e.fast = &laneEnd{lane: w.lane, reads: e == w.b}
		e.install(false)
	}
}

// collect queues the writer's new records.
func (w *world) collect() {
	b := make([]byte, 256)
	n, _ := unix.Read(w.in, b)
	for b = b[:max(n, 0)]; len(b) > 0; {
		h, err := wire.ParseHeader(b)
		must(w.a.t, err)
		w.queue, b = append(w.queue, b[:wire.HeaderSize+h.Size]), b[wire.HeaderSize+h.Size:]
	}
}

func (w *world) endOutput(how func()) {
	how()
	w.collect()
	w.queue, w.closed = append(w.queue, nil), true
}

func (w *world) closeWrite() { must(w.a.t, w.a.CloseWrite()) }

func (w *world) forward() {
	if len(w.queue[0]) == 0 {
		must(w.a.t, unix.Shutdown(w.out, unix.SHUT_WR))
	} else {
		_, err := unix.Write(w.out, w.queue[0])
		must(w.a.t, err)
	}
	if w.queue = w.queue[1:]; w.b.watched&forRecords != 0 {
		w.b.socketEvent(false) // which the watch does too, but later
	}
}

func (w *world) read() {
	b, before := w.b, w.b.got
	w.result = b.receive(b.TryRead, make([]byte, 2))
	if w.result == nil && b.got == before && b.in.onPath() && b.in.path != nil && b.in.end == nil && b.watched&forRecords == 0 {
		w.result = errors.New("a Read would sleep on the path, and nothing on TCP would wake it")
	}
}

func (w *world) canDeliver() bool {
	return w.lane.arrived < len(w.lane.offsets) && !w.lane.readerFailed
}

func (w *world) failReader() { w.lane.readerFailed = true; w.b.pathChanged(w.b.fast) }

type event struct {
	name     string
	possible func(w *world) bool
	happen   func(w *world)
}

func events(writes int) []event {
	open := func(w *world) bool { return !w.closed }
	return []event{
		{"write", func(w *world) bool { return !w.closed && w.a.sent < writes }, func(w *world) { w.a.send(1) }},
		{"read", func(w *world) bool { return w.result == nil }, (*world).read},
		{"TCP delivers", func(w *world) bool { return len(w.queue) > 0 }, (*world).forward},
		{"the path delivers", (*world).canDeliver, func(w *world) { w.lane.arrived++ }},
		{"the path confirms", func(w *world) bool { return !w.closed && !w.lane.writerFailed && w.lane.confirmed < w.lane.arrived },
			func(w *world) { w.lane.confirmed = w.lane.arrived }},
		{"the writer's path ends", func(w *world) bool { return !w.lane.writerFailed },
			func(w *world) { w.lane.writerFailed = true; w.a.pathChanged(w.a.fast) }},
		{"the reader's path ends", func(w *world) bool { return !w.lane.readerFailed }, (*world).failReader},
		{"a new path", func(w *world) bool { return len(w.kinds) > 0 && w.a.CanInstall() == nil && w.b.CanInstall() == nil }, (*world).join},
		{"CloseWrite", open, func(w *world) { w.endOutput(w.closeWrite) }},
		{"CloseWrite on a prompt path", func(w *world) bool { return !w.closed && w.a.out.moved && !w.lane.instant },
			func(w *world) { w.lane.prompt = true; w.endOutput(w.closeWrite) }},
		{"the writer exits", open, func(w *world) { w.exited = true; w.endOutput(w.a.exit) }},
	}
}

// state has all that the future depends on.
func (w *world) state() string {
	r, o, unread := &w.b.in, &w.a.out, make([]byte, 256)
	n, _, _ := unix.Recvfrom(w.b.sock.FD(), unread, unix.MSG_PEEK)
	return fmt.Sprint(*w.lane, w.kinds, w.queue, [][]byte{unread[:max(n, 0)], w.b.sock.Buffered()}, w.exited, w.result,
		r.offset, r.at, r.left, r.moved, r.instant, r.path == nil, !r.behind, r.end, w.b.watched,
		w.closed, o.offset, w.closed || o.moved, w.closed || o.unsaid, w.closed || o.path == nil, w.closed || !o.behind)
}

// finish lets all that is under way arrive, and judges how the stream ends.
func (w *world) finish() error {
	if !w.closed {
		w.endOutput(w.closeWrite)
	}
	for len(w.queue) > 0 {
		w.forward()
	}
	if w.exited {
		w.lane.writerFailed = true
		w.failReader()
	}
	for w.canDeliver() {
		w.lane.arrived++
	}
	for i := 0; i <= w.a.sent && w.result == nil; i++ {
		w.read()
	}
	if w.result == io.EOF && w.b.got == w.a.sent || errors.Is(w.result, syscall.ECONNRESET) && w.exited && w.doubt {
		return nil
	}
	return fmt.Errorf("%d of %d bytes came, and then: %w", w.b.got, w.a.sent, cmp.Or(w.result, io.ErrNoProgress))
}

func TestEveryOrderOfASwitch(t *testing.T) {
	if testenv.InVM() {
		t.Skip("it uses no device, and the guest is slow")
	}
	// One lasting watch spares each order the start of the goroutine that watches share.
	idle, _ := plainPair(t, poller.Never)
	must(t, idle.OnInputEnd(func() {}))
	const instant, device = true, false
	for name, c := range map[string]struct {
		kinds  []bool
		writes int
	}{
		"one ring":             {[]bool{instant}, 4},
		"one device":           {[]bool{device}, 3},
		"two rings":            {[]bool{instant, instant}, 3},
		"two devices":          {[]bool{device, device}, 2},
		"a device, and a ring": {[]bool{device, instant}, 2},
		"a ring, and a device": {[]bool{instant, device}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			all, seen := events(c.writes), map[string]bool{}
			for orders := [][]*event{nil}; len(orders) > 0; orders = orders[1:] {
				w := newWorld(t, c.kinds)
				var names []string
				for _, e := range orders[0] {
					e.happen(w)
					w.collect()
					names = append(names, e.name)
				}
				var err error
				if state := w.state(); !seen[state] {
					seen[state] = true
					for i := range all {
						if all[i].possible(w) {
							orders = append(orders, append(slices.Clip(orders[0]), &all[i]))
						}
					}
					err = w.finish()
				}
				if w.end(); err != nil {
					t.Fatalf("after %q, %v", names, err)
				}
			}
			t.Logf("%d states", len(seen))
		})
	}
}
