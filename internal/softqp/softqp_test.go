package softqp

// The contract tests are in internal/verbs. These cover what the contract leaves open,
// and what the kernel's software devices cannot show.

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const depth = 4

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

type requests chan verbs.Endpoint

func (r requests) Request(ep verbs.Endpoint, _ verbs.ConnParams) { r <- ep }
func (requests) Dropped(error)                                   {}
func (requests) Failed(error)                                    {}

// An end's channels have no buffer, so a handler that ran inside the test's own call would deadlock.
type end struct {
	verbs.Endpoint
	verbs.QP
	t      *testing.T
	region *verbs.Region
	fired  chan struct{}
	events chan verbs.Event
}

func (e *end) Completions()         { e.fired <- struct{}{} }
func (e *end) Event(ev verbs.Event) { e.events <- ev }

func newEnd(t *testing.T, ep verbs.Endpoint) *end {
	e := &end{Endpoint: ep, t: t, fired: make(chan struct{}), events: make(chan verbs.Event)}
	_, err := ep.CreateCQ(2 * depth)
	must(t, err)
	e.QP, _, err = ep.CreateQP(verbs.Caps{SendDepth: depth, RecvDepth: depth, InlineSize: 8}, e)
	must(t, err)
	e.region, err = ep.Device().Register(make([]byte, 8), verbs.LocalWrite|verbs.RemoteRead|verbs.WindowBind)
	must(t, err)
	return e
}

func listen(t *testing.T, p *Provider) (verbs.Listener, requests) {
	l, err := p.Bind(netip.MustParseAddrPort("192.0.2.1:0"), false)
	must(t, err)
	r := make(requests)
	must(t, l.Listen(r))
	return l, r
}

func dial(t *testing.T, p *Provider, addr netip.AddrPort) *end {
	ep, err := p.Resolve(t.Context(), netip.AddrPort{}, addr)
	must(t, err)
	e := newEnd(t, ep)
	must(t, e.Connect(verbs.ConnParams{ReadDepth: 1}))
	return e
}

func pair(t *testing.T) (a, b *end) {
	p := New()
	l, r := listen(t, p)
	a = dial(t, p, l.Addr())
	b = newEnd(t, <-r)
	must(t, b.Accept(verbs.ConnParams{ReadDepth: 1}))
	a.expectEvent(verbs.Established)
	b.expectEvent(verbs.Established)
	return a, b
}

// withPair runs test in a bubble, where waiting for what never comes fails at once.
func withPair(t *testing.T, test func(t *testing.T, a, b *end)) {
	synctest.Test(t, func(t *testing.T) {
		a, b := pair(t)
		test(t, a, b)
	})
}

func (e *end) recv() error {
	return e.Post([]verbs.RecvWR{{Buf: e.region.Mem, Region: e.region}}, nil)
}

func (e *end) send(signal bool) error {
	return e.Post(nil, []verbs.SendWR{{Op: verbs.OpSend, Signal: signal, Buf: e.region.Mem, Region: e.region}})
}

// expect empties the CQ.
func (e *end) expect(want ...verbs.Status) {
	e.t.Helper()
	var out [2 * depth]verbs.Completion
	n, _, err := e.Poll(out[:])
	must(e.t, err)
	for i := range max(n, len(want)) {
		if n != len(want) || out[i].Status != want[i] {
			e.t.Fatalf("polled %+v, want %v", out[:n], want)
		}
	}
}

func (e *end) expectEvent(kind verbs.EventKind) {
	e.t.Helper()
	if ev := <-e.events; ev.Kind != kind {
		e.t.Fatalf("got %+v, want an event of kind %d", ev, kind)
	}
}

func (e *end) expectNoCall() {
	e.t.Helper()
	synctest.Wait()
	select {
	case <-e.fired:
		e.t.Fatal("the CQ fired")
	case ev := <-e.events:
		e.t.Fatalf("got %+v", ev)
	default:
	}
}

func TestBindingsThatOverlap(t *testing.T) {
	for _, tc := range []struct {
		first, second   string
		v6only, overlap bool
	}{
		{"0.0.0.0:1", "127.0.0.1:1", false, true},
		{"127.0.0.1:1", "[::]:1", false, true},
		{"127.0.0.1:1", "[::ffff:127.0.0.1]:1", false, true},
		{"0.0.0.0:1", "[::]:1", true, false},
		{"0.0.0.0:1", "[::1]:1", false, false},
		{"127.0.0.1:1", "127.0.0.2:1", false, false},
		{"127.0.0.1:0", "127.0.0.1:0", false, false},
	} {
		p := New()
		_, err := p.Bind(netip.MustParseAddrPort(tc.first), tc.v6only)
		must(t, err)
		if _, err = p.Bind(netip.MustParseAddrPort(tc.second), tc.v6only); errors.Is(err, syscall.EADDRINUSE) != tc.overlap {
			t.Errorf("%+v gave %v", tc, err)
		}
	}
}

func TestFabricsAreApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _ := listen(t, New())
		dial(t, New(), l.Addr()).expectEvent(verbs.Rejected)
	})
}

func TestCloseRefusesWaitingRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New()
		l, r := listen(t, p)
		dial(t, p, l.Addr())
		synctest.Wait() // the handler has the first request, and holds up the second
		second := dial(t, p, l.Addr())
		must(t, l.Close())
		<-r
		second.expectEvent(verbs.Rejected)
	})
}

func TestOnlyPollingFreesSlots(t *testing.T) {
	withPair(t, func(t *testing.T, a, b *end) {
		for range 2 {
			for i := range depth {
				must(t, b.recv())
				must(t, a.send(i == depth-1))
			}
			wantErr(t, a.send(true), syscall.ENOMEM)
			wantErr(t, b.recv(), syscall.ENOMEM)
			a.expect(verbs.Success)
			b.expect(make([]verbs.Status, depth)...)
		}
	})
}

func TestPeerOutlivesDisconnect(t *testing.T) {
	withPair(t, func(t *testing.T, a, b *end) {
		must(t, a.recv())
		must(t, b.recv())
		a.Disconnect()
		a.expect(verbs.Flushed)
		b.expectEvent(verbs.Disconnected)
		b.expect()
		must(t, b.send(false))
		b.expect(verbs.RetryExceeded, verbs.Flushed)
	})
}

func TestWindowMisuse(t *testing.T) {
	for name, ops := range map[string][]verbs.Op{
		"bound twice":             {verbs.OpBind, verbs.OpBind},
		"invalidated unbound":     {verbs.OpInvalidate},
		"bound with the last key": {verbs.OpBind, verbs.OpInvalidate, verbs.OpBind},
	} {
		t.Run(name, func(t *testing.T) {
			withPair(t, func(t *testing.T, a, _ *end) {
				w, err := a.NewWindow()
				must(t, err)
				for _, op := range ops {
					a.expect()
					must(t, a.Post(nil, []verbs.SendWR{{Op: op, Buf: a.region.Mem, Region: a.region, Window: w}}))
				}
				a.expect(verbs.BindError)
				Cut(a.Endpoint) // so that the peer is owed no event
				wantErr(t, a.Destroy(), syscall.EBUSY)
			})
		})
	}
}

func TestChannel(t *testing.T) {
	withPair(t, func(t *testing.T, a, b *end) {
		ch, woke := b.Channel(), make(chan bool)
		arrive := func() {
			must(t, b.recv())
			must(t, b.Arm())
			must(t, a.send(false))
		}
		wait := func(then func(), want bool) {
			t.Helper()
			go func() { woke <- ch.Wait() }()
			synctest.Wait()
			if then(); <-woke != want {
				t.Fatalf("Wait did not report %v", want)
			}
		}
		must(t, ch.Claim())
		wait(arrive, true)
		wait(ch.Interrupt, false)
		ch.Interrupt()
		arrive()
		if ch.Wait() || !ch.Wait() {
			t.Fatal("want the interrupt, and then the event")
		}
		b.expectNoCall()
		wait(func() { must(t, b.Destroy()) }, false)
		a.expectEvent(verbs.Disconnected)
	})
}

func TestCutLosesEverything(t *testing.T) {
	withPair(t, func(t *testing.T, a, b *end) {
		Cut(a.Endpoint)
		for _, e := range []*end{a, b} {
			must(t, e.recv())
			must(t, e.Arm())
		}
		must(t, a.send(true))
		must(t, b.Post(nil, []verbs.SendWR{{
			Op: verbs.OpRead, Signal: true, Buf: b.region.Mem, Region: b.region,
			RemoteKey: a.region.RKey, RemoteAddr: verbs.Address(a.region.Mem),
		}}))
		for _, e := range []*end{a, b} {
			e.expectNoCall()
			e.expect()
			e.Disconnect()
			e.expect(verbs.Flushed, verbs.Flushed)
		}
	})
}

func TestSteadyTrafficDoesNotAllocate(t *testing.T) {
	a, b := pair(t)
	must(t, a.Channel().Claim())
	recvs := []verbs.RecvWR{{Buf: b.region.Mem, Region: b.region}}
	sends := []verbs.SendWR{{Op: verbs.OpSend, Signal: true, Buf: a.region.Mem, Region: a.region}}
	out := make([]verbs.Completion, 1)
	allocs := testing.AllocsPerRun(1000, func() {
		must(t, errors.Join(a.Arm(), b.Arm(), b.Post(recvs, nil), a.Post(nil, sends)))
		a.Channel().Wait()
		<-b.fired
		_, _, errA := a.Poll(out)
		_, _, errB := b.Poll(out)
		must(t, errors.Join(errA, errB))
	})
	if allocs != 0 {
		t.Errorf("a message takes %v allocations", allocs)
	}
}
