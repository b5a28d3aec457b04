package verbs_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	fabric = testenv.Current()
	soft   = softqp.New()
	// caps fit every fabric.
	caps = verbs.Caps{SendDepth: 40, RecvDepth: 40, InlineSize: 64}
)

const readDepth = 2

// provider never returns a card model, whose limits are narrower than these tests need.
func provider(t *testing.T) verbs.Provider {
	if testenv.InVM() {
		return fabric.Provider(t)
	}
	return soft
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await[T any](t *testing.T, ch <-chan T, what string) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(testenv.Patience):
		t.Fatalf("no %s came", what)
	}
	return v
}

func anyPort(host string) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(host), 0) }

func randomBytes(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(rand.Uint32())
	}
	return b
}

// checkPrivate allows the padding that InfiniBand adds.
func checkPrivate(t *testing.T, got, want []byte) {
	t.Helper()
	if rest, ok := bytes.CutPrefix(got, want); !ok || len(bytes.Trim(rest, "\x00")) > 0 {
		t.Errorf("private data is %x, want %x", got, want)
	}
}

type request struct {
	ep   verbs.Endpoint
	peer verbs.ConnParams
}

type server struct {
	verbs.Listener
	t        *testing.T
	requests chan request
}

func (s *server) Request(ep verbs.Endpoint, peer verbs.ConnParams) { s.requests <- request{ep, peer} }
func (s *server) Dropped(err error)                                { s.t.Log("dropped a request:", err) }
func (s *server) Failed(err error)                                 { s.t.Error("the listener failed:", err) }

func listen(t *testing.T, addr netip.AddrPort) *server {
	t.Helper()
	l, err := provider(t).Bind(addr, false)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() }) // the test may have closed it
	s := &server{l, t, make(chan request, 16)}
	must(t, l.Listen(s))
	return s
}

// take returns the next request.
func (s *server) take() (*end, verbs.ConnParams) {
	s.t.Helper()
	r := await(s.t, s.requests, "request")
	return newEnd(s.t, r.ep), r.peer
}

// An end is one side of a connection. The test's own goroutine drives both.
type end struct {
	verbs.Endpoint
	t       *testing.T
	qp      verbs.QP
	peer    *end
	fired   chan struct{}
	events  chan verbs.Event
	polled  []verbs.Completion
	pollErr error
	posted  map[uint64][]byte
	regions []*verbs.Region
	windows []*verbs.Window
	gone    bool
}

func (e *end) Event(ev verbs.Event) { e.events <- ev }

func (e *end) Completions() {
	select {
	case e.fired <- struct{}{}:
	default:
	}
}

func newEnd(t *testing.T, ep verbs.Endpoint) *end {
	e := &end{Endpoint: ep, t: t, fired: make(chan struct{}, 1), events: make(chan verbs.Event, 16), posted: map[uint64][]byte{}}
	t.Cleanup(e.destroy)
	return e
}

func (e *end) destroy() {
	if e.gone {
		return
	}
	e.gone = true
	e.Disconnect()
	err := errors.Join(e.closeWindows(), e.Destroy())
	for _, r := range e.regions {
		err = errors.Join(err, e.Device().Deregister(r))
	}
	if err != nil {
		e.t.Error(err)
	}
}

func (e *end) closeWindows() (err error) {
	for _, w := range e.windows {
		err = errors.Join(err, e.qp.CloseWindow(w))
	}
	e.windows = nil
	return err
}

func resolve(t *testing.T, local, remote netip.AddrPort) *end {
	t.Helper()
	ep, err := provider(t).Resolve(t.Context(), local, remote)
	must(t, err)
	return newEnd(t, ep)
}

func (e *end) createQueues() {
	e.t.Helper()
	depth, err := e.CreateCQ(caps.SendDepth + caps.RecvDepth)
	must(e.t, err)
	var granted verbs.Caps
	e.qp, granted, err = e.CreateQP(caps, e)
	must(e.t, err)
	if depth < caps.SendDepth+caps.RecvDepth || granted.SendDepth < caps.SendDepth ||
		granted.RecvDepth < caps.RecvDepth || granted.InlineSize < caps.InlineSize {
		e.t.Fatalf("asked for %+v, and got %+v with a CQ of %d", caps, granted, depth)
	}
}

func (e *end) connect(private []byte) {
	e.t.Helper()
	e.createQueues()
	must(e.t, e.Connect(verbs.ConnParams{Private: private, ReadDepth: readDepth}))
}

func (e *end) accept(private []byte) {
	e.t.Helper()
	e.createQueues()
	must(e.t, e.Accept(verbs.ConnParams{Private: private, ReadDepth: readDepth}))
}

func (e *end) expectEvent(kind verbs.EventKind) verbs.Event {
	e.t.Helper()
	ev := await(e.t, e.events, "event")
	if ev.Kind != kind || (ev.Err == nil) != (kind == verbs.Established) {
		e.t.Fatalf("got %+v, want an event of kind %d", ev, kind)
	}
	return ev
}

// dial returns both ends of a connection on which the dialer has spoken, as
// iWARP requires before the listener may.
func (s *server) dial(local, remote netip.AddrPort) (dialer, accepted *end) {
	s.t.Helper()
	a := resolve(s.t, local, remote)
	a.connect(nil)
	b, _ := s.take()
	b.accept(nil)
	a.expectEvent(verbs.Established)
	b.expectEvent(verbs.Established)
	a.peer, b.peer = b, a
	a.transfer([]byte("hello"))
	return a, b
}

func pair(t *testing.T) (dialer, accepted *end) {
	t.Helper()
	s := listen(t, anyPort(fabric.Host))
	return s.dial(netip.AddrPort{}, s.Addr())
}

func (e *end) register(mem []byte, access verbs.Access) *verbs.Region {
	e.t.Helper()
	r, err := e.Device().Register(mem, access)
	must(e.t, err)
	e.regions = append(e.regions, r)
	return r
}

// recv posts one receive of the given size for each id, all in one call.
func (e *end) recv(size int, ids ...uint64) {
	e.t.Helper()
	r := e.register(make([]byte, size*len(ids)), verbs.LocalWrite)
	var wrs []verbs.RecvWR
	for i, id := range ids {
		e.posted[id] = r.Mem[i*size:][:size]
		wrs = append(wrs, verbs.RecvWR{ID: id, Buf: e.posted[id], Region: r})
	}
	must(e.t, e.qp.Post(wrs, nil))
}

// post registers what is sent inline, since a device may ignore the request to copy it.
func (e *end) post(wrs ...verbs.SendWR) {
	e.t.Helper()
	for i := range wrs {
		if wr := &wrs[i]; wr.Op == verbs.OpSendInline && wr.Region == nil {
			wr.Region = e.register(wr.Buf, 0)
		}
	}
	must(e.t, e.qp.Post(nil, wrs))
}

func inline(id uint64, msg []byte) verbs.SendWR {
	return verbs.SendWR{ID: id, Op: verbs.OpSendInline, Signal: true, Buf: msg}
}

// transfer moves one small message to the peer and checks it.
func (e *end) transfer(msg []byte) {
	e.t.Helper()
	e.peer.recv(len(msg), 1000)
	e.post(inline(1001, msg))
	e.peer.expectMessage(1000, msg)
	e.expect(1001, verbs.Success)
}

func (e *end) poll() {
	if e.gone || e.pollErr != nil {
		return
	}
	var out [7]verbs.Completion
	n, _, err := e.qp.Poll(out[:])
	e.polled, e.pollErr = append(e.polled, out[:n]...), err
}

// pollUntil leaves the peer alone, since a device needs no help from its library.
func (e *end) pollUntil(what string, done func() bool) {
	e.t.Helper()
	testenv.Eventually(e.t, func() error {
		if e.poll(); !done() {
			return errors.New("no " + what + " came")
		}
		return nil
	})
}

func (e *end) next() verbs.Completion {
	e.t.Helper()
	e.pollUntil("completion", func() bool { return len(e.polled) > 0 || e.pollErr != nil })
	if len(e.polled) == 0 {
		e.t.Fatal(e.pollErr)
	}
	c := e.polled[0]
	e.polled = e.polled[1:]
	return c
}

func (e *end) expect(id uint64, status verbs.Status) verbs.Completion {
	e.t.Helper()
	c := e.next()
	if c.ID != id || c.Status != status {
		e.t.Fatalf("work %d ended with %v, want %d with %v", c.ID, c.Status, id, status)
	}
	return c
}

func (e *end) expectMessage(id uint64, want []byte) {
	e.t.Helper()
	c := e.expect(id, verbs.Success)
	if c.Size != len(want) || !bytes.Equal(e.posted[id][:c.Size], want) {
		e.t.Fatalf("receive %d has %d bytes that are not the %d sent", id, c.Size, len(want))
	}
}

// expectFailure waits for any of the ways in which a connection can be seen to end.
func (e *end) expectFailure() {
	e.t.Helper()
	e.pollUntil("sign of failure", func() bool {
		for _, c := range e.polled {
			if c.Status != verbs.Success {
				return true
			}
		}
		return e.pollErr != nil || len(e.events) > 0
	})
}
