//go:build linux

package rpc

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A tiedPair is two engines whose paths a test fails and replaces. Package conn would tie
// none on loopback, and would pause before each new path. The dialer comes first.
type tiedPair struct {
	t        *testing.T
	setup    setup.Config
	address  netip.AddrPort
	accepted chan *setup.Path
	ends     [2]*engine.Conn
	paths    [2]*setup.Path
	epoch    uint32
}

func (p *tiedPair) Admit(setup.Request) (setup.Admission, error) {
	return setup.Admission{Established: func(path *setup.Path) { p.accepted <- path }, Failed: func() {}}, nil
}

func (*tiedPair) Refused(netip.AddrPort, error) {}

func newTiedPair(t *testing.T) *tiedPair {
	cfg, err := engine.Settings{LivenessTimeout: -1}.Config(pool.Default())
	must(t, err)
	card := faulty.Wrap(testenv.Current().Provider(t), faulty.Profile{CopiesViews: true, InlineLimit: 48})
	p := &tiedPair{t: t, setup: cfg.Setup(card), accepted: make(chan *setup.Path, 1)}
	l, err := setup.Listen(t.Context(), netip.MustParseAddrPort(fabric.anyPort), setup.AnyFamily, p.setup, p)
	must(t, err)
	t.Cleanup(func() { l.Close() })
	p.address = l.Addr()
	p.connect()

	plain := tcp.listener(t, tcp.anyPort)
	dialed := tcp.connect(t, plain.Addr().String())
	accepted, err := plain.Accept()
	must(t, err)
	for side, socket := range []net.Conn{dialed, accepted} {
		cfg.Tie = engine.Tie{Conn: socket.(*net.TCPConn), Switched: func(engine.Switch) {}}
		p.ends[side] = engine.New(p.paths[side], cfg)
	}
	return p
}

func (p *tiedPair) connect() {
	dialed, err := setup.Dial(p.t.Context(), netip.AddrPort{}, p.address, p.setup)
	must(p.t, err)
	p.paths = [2]*setup.Path{dialed, await(p.t, p.accepted)}
	for _, path := range p.paths {
		path.Own.Bond.Kind = setup.Join
	}
}

// carry makes c, which is unused, the face of one end.
func (p *tiedPair) carry(c net.Conn, side int) net.Conn {
	engine.Of(c.(*conn.Conn)).Abort(net.ErrClosed)
	engine.Attach(c.(*conn.Conn), p.ends[side])
	return c
}

func (p *tiedPair) endpoint(side int) *faulty.Endpoint {
	return p.paths[side].Link.Endpoint().(*faulty.Endpoint)
}

func (p *tiedPair) awaitPath(onTCP bool) {
	until(p.t, "both ends have switched", func() bool { return p.ends[0].Paths().OnTCP == onTCP && p.ends[1].Paths().OnTCP == onTCP })
}

func (p *tiedPair) restore() {
	p.connect()
	p.epoch++
	p.paths[0].Probe()
	for _, side := range []int{1, 0} {
		_, err := p.paths[side].Receive(patient(p.t))
		must(p.t, err)
		p.ends[side].Offer(p.paths[side], p.epoch)
	}
	p.awaitPath(false)
}

// A tiedListener gives the one connection that it accepts to a tiedPair.
type tiedListener struct {
	net.Listener
	pair *tiedPair
}

func (l tiedListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.pair.carry(c, 1), nil
}

func TestCallsOutliveTheirPaths(t *testing.T) {
	size, rounds := 2*mib+5, 12
	if testenv.InVM() {
		size, rounds = 300*kib, 4
	}
	p, cfg := newTiedPair(t), readConfig()
	cfg.Checksum = true
	l := fabric.listener(t, fabric.anyPort)
	s := serveOn(t, tiedListener{l, p}, &ServerConfig{Config: cfg})
	var calls, runs atomic.Int32
	s.HandleFunc("plain", func(ctx context.Context, req []byte) ([]byte, error) {
		runs.Inc()
		return echo(ctx, req)
	})
	s.HandleBuffers("buffers", func(ctx context.Context, req *Request) (Response, error) {
		runs.Inc()
		return echoBuffers(ctx, req)
	})
	c := NewClient(p.carry(fabric.connect(t, l.Addr().String()), 0), &ClientConfig{Config: cfg})
	defer c.Close()
	callBoth := func() error {
		first := int64(calls.Add(2))
		plain := startCall(patient(t), c, "plain", patterned(first, size))
		return errors.Join(roundTripBuffers(patient(t), c, "buffers", patterned(first+1, size)), <-plain)
	}
	byRead := func() uint64 { return c.Stats().ReceivedByRead + s.Stats().ReceivedByRead }

	for round := range rounds {
		before := byRead()
		must(t, callBoth())
		if byRead() == before {
			t.Fatalf("path %d carried no READ", round)
		}
		// Either a READ fails, or the path does while offers and READs are on their way.
		victim := p.endpoint(round % 2)
		if round%4 < 2 {
			victim.FailReads()
		}
		before = byRead()
		during := start(callBoth)
		if round%4 >= 2 {
			until(t, "a body is moving", func() bool { return byRead() != before })
			victim.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")})
		}
		p.awaitPath(true)
		if round%3 == 0 { // else the calls may meet the next path
			must(t, errors.Join(await(t, during), callBoth()))
			p.restore()
		} else {
			p.restore()
			must(t, await(t, during))
		}
	}
	if runs.Load() != calls.Load() || c.Stats().ReadFallbacks == 0 || s.Stats().ReadFallbacks == 0 {
		t.Errorf("%d calls ran %d times, with %d and %d pieces streamed", calls.Load(), runs.Load(), c.Stats().ReadFallbacks, s.Stats().ReadFallbacks)
	}
}
