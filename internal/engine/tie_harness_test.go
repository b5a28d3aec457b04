package engine_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// The sides of a tied connection.
const dialing, listening = 0, 1

// A tieRig does for two engines what package conn does: it ties them, and finds them new paths.
type tieRig struct {
	t        *testing.T
	devices  [2]*faulty.Provider
	configs  [2]engine.Config
	address  netip.AddrPort
	accepted paths
	sockets  [2]*net.TCPConn
	// ends has no engine at a side that the test plays.
	ends [2]*engine.Conn
	// first is the first fast path, newest has the endpoints of the last, and epoch is its number.
	first  [2]*setup.Path
	newest [2]*faulty.Endpoint
	epoch  uint32
}

func newTieRig(t *testing.T, devices [2]*faulty.Provider, configs [2]engine.Config) *tieRig {
	r := &tieRig{t: t, devices: devices, configs: configs, accepted: make(paths, 1)}
	l, err := setup.Listen(t.Context(), netip.MustParseAddrPort(testenv.Current().AnyPort()), setup.AnyFamily, configs[listening].Setup(devices[listening]), r.accepted)
	check(t, err)
	t.Cleanup(func() { l.Close() })
	r.address = l.Addr()
	r.first, err = r.connect()
	check(t, err)

	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)
	defer tcp.Close()
	r.sockets[dialing], err = net.DialTCP("tcp", nil, tcp.Addr().(*net.TCPAddr))
	check(t, err)
	r.sockets[listening], err = tcp.AcceptTCP()
	check(t, err)
	return r
}

// rigOn returns a rig whose sides are alike.
func rigOn(t *testing.T, profile faulty.Profile, cfg engine.Config) *tieRig {
	p := device(t, profile)
	return newTieRig(t, [2]*faulty.Provider{p, p}, [2]engine.Config{cfg, cfg})
}

func (r *tieRig) connect() ([2]*setup.Path, error) {
	dialed, err := setup.Dial(r.t.Context(), netip.AddrPort{}, r.address, r.configs[dialing].Setup(r.devices[dialing]))
	if err != nil {
		return [2]*setup.Path{}, err
	}
	both := [2]*setup.Path{dialed, <-r.accepted}
	for side, path := range both {
		path.Own.Bond.Kind = setup.Join
		r.newest[side] = path.Link.Endpoint().(*faulty.Endpoint)
	}
	return both, nil
}

func (r *tieRig) start(side int) *engine.Conn {
	cfg := r.configs[side]
	cfg.Tie = engine.Tie{Conn: r.sockets[side], Switched: func(engine.Switch) {}}
	c := start(r.t, r.first[side], cfg)
	r.t.Cleanup(func() { c.Abort(net.ErrClosed) })
	r.ends[side] = c
	return c
}

func (r *tieRig) startBoth() (dialer, listener *engine.Conn) {
	return r.start(dialing), r.start(listening)
}

// play leaves a side to the test, which has its socket. Its fast path says nothing.
func (r *tieRig) play(side int) tcpPeer {
	r.t.Cleanup(func() {
		_ = r.sockets[side].Close()
		r.first[side].Abort()
	})
	check(r.t, r.sockets[side].SetDeadline(time.Now().Add(testenv.Patience)))
	return tcpPeer{r.t, r.sockets[side]}
}

// offer probes a new path and offers it to the listener and then to the dialer, but not if
// between returns false. It reports whether the last engine to be asked took it.
func (r *tieRig) offer(between func() bool) (taken bool) {
	ctx, cancel := context.WithTimeout(r.t.Context(), testenv.Patience)
	defer cancel()
	both, err := r.connect()
	if err != nil { // a tight pool may have no room for it yet
		return false
	}
	r.epoch++
	both[dialing].Probe()
	for _, side := range []int{listening, dialing} {
		path := both[side]
		_, err := path.Receive(ctx)
		switch {
		case err != nil || side == dialing && between != nil && !between():
			path.Abort()
		case r.ends[side] != nil:
			taken = r.ends[side].Offer(path, r.epoch)
		default:
			path.Probe()
			r.t.Cleanup(path.Abort)
		}
	}
	return taken
}

func (r *tieRig) awaitPath(onTCP bool, switches uint64) {
	r.t.Helper()
	until(r.t, "the ends have switched", func() bool {
		for _, c := range r.ends {
			if c != nil && (c.Paths().OnTCP != onTCP || c.Paths().Switches != switches) {
				return false
			}
		}
		return true
	})
}

// kill reports a fatal error of the QP, also on an endpoint that is silent.
func kill(ep *faulty.Endpoint) {
	ep.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")})
}

// A tcpPeer is the far end of an engine's TCP connection.
type tcpPeer struct {
	t *testing.T
	*net.TCPConn
}

func encode(frames ...tie.Frame) (b []byte) {
	for _, f := range frames {
		b = f.Append(b)
	}
	return b
}

func (p tcpPeer) send(frames ...tie.Frame) {
	p.t.Helper()
	check(p.t, errorOf(p.Write(encode(frames...))))
}

// framesUntil returns those before the first of the given kind.
func (p tcpPeer) framesUntil(kind tie.Kind) (frames []tie.Frame) {
	p.t.Helper()
	for b := []byte(nil); ; {
		f, size, err := tie.Parse(b)
		check(p.t, err)
		switch {
		case size == 0:
			more := make([]byte, 64<<10)
			n, err := io.ReadAtLeast(p, more, 1)
			check(p.t, err)
			b = append(b, more[:n]...)
		case f.Kind == kind:
			return frames
		default:
			frames, b = append(frames, f), b[size:]
		}
	}
}
