package conn

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// On the network "tcp" either end may be a plain program, which must never see an added byte, and
// anyone may hold the RDMA port or claim a connection. So the two ends meet on a second, short TCP
// connection to the same address, which only the true server can answer:
//
//	dialer                                         listener
//	announces its port, by rdma_cm             --> refuses with Expected, if it has the connection
//	calls from that port, and sends a mark     --> keeps the call from Accept, and says its magic
//	sends a greeting with the secret           --> invites the mark of the first connection
//	sends that mark, which shows that it owns  --> sends its offer
//
// A plain server can see such a call, as a connection with no bytes.

const (
	// holdLimit is the longest that a false announcement can keep a plain client from Accept.
	holdLimit = 2 * time.Second
	// maxAnnounced is how many calls a listener expects at once.
	maxAnnounced = 256
)

var errOtherServer error = reasoned{Unproven, errors.New(`the listener on RDMA is not the server that TCP reaches, or a firewall strips urgent data; use the network "sluice"`)}

// introduced returns the offer of a listener that has the connection's secret.
func (c *connection) introduced(ctx context.Context, why motive) (offer wire.Offer, err error) {
	c.mu.Lock()
	known := c.offer
	c.mu.Unlock()
	if known != nil {
		return *known, nil
	}
	err = c.besideRoute().try(why, func() error {
		ctx, cancel := stepContext(ctx, why)
		defer cancel()
		offer, err = c.introduce(ctx)
		if errors.Is(err, errOtherServer) && c.stream.Socket().HungUp() {
			return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, stream.ErrEnded) // and its listener has taken the call along
		}
		return err
	})
	if err == nil {
		(*observer)(c).Offered(offer)
	}
	return offer, err
}

// besideRoute is apart from that of a join to the same address, whose success says less.
func (c *connection) besideRoute() route {
	r := c.routeTo(addrPortOf(c.local).Addr(), addrPortOf(c.remote))
	r.announces = true
	return r
}

// announce returns the listener's refusal.
func (c *connection) announce(ctx context.Context, sidePort uint16) error {
	cfg, to := c.setupConfig(), addrPortOf(c.remote)
	cfg.NoIWARP = true
	cfg.Claim = func(_, _ netip.AddrPort) setup.Claim {
		return setup.Claim{Port: c.ends().dialer.Port(), SidePort: sidePort}
	}
	p, err := setup.Dial(ctx, source(addrPortOf(c.local).Addr()), to, cfg)
	if err == nil {
		go p.Abort()
		return errNoProof
	}
	return explainSilence(err, to)
}

// isHeldBack asks whether the listener waits for a join. A no is remembered, as failures are. Each
// question takes descriptors, so the many that fall due together take turns.
func (c *connection) isHeldBack() bool {
	r := c.besideRoute()
	r.looks = true
	for !c.closed.Load() && c.admits(RDMA) == nil {
		err := r.try(byTraffic, func() error {
			ctx, cancel := stepContext(context.Background(), byTraffic)
			defer cancel()
			if errors.Is(c.announce(ctx, 0), setup.Expected) {
				return nil
			}
			return errors.New("it does not")
		})
		if !errors.Is(err, errCrowded) {
			return err == nil
		}
		time.Sleep(rand.N(firstPause))
	}
	return false
}

func (c *connection) introduce(ctx context.Context) (offer wire.Offer, err error) {
	if c.stream.Pinned() {
		return offer, stream.ErrPinned
	}
	side, err := c.callAside(ctx)
	if err != nil {
		return offer, err
	}
	defer side.Close()
	defer context.AfterFunc(ctx, func() { _ = side.Close() })()

	var sock socket.Socket
	sock.Init(side)
	magic := make([]byte, len(wire.ListenerMagic))
	err = sock.Mark()
	if err == nil {
		_, err = io.ReadFull(side, magic)
	}
	if err != nil || string(magic) != wire.ListenerMagic {
		return offer, errOtherServer
	}
	secret := c.secret()
	if err := c.stream.Introduce(secret); err != nil {
		return offer, err
	}
	greeting := wire.Greeting{Messages: c.backend.Messages, Secret: secret}.Append(nil)
	if _, err := side.Write(wire.AppendAddr(wire.AppendAddr(greeting, c.ends().dialer), c.ends().listener)); err != nil {
		return offer, errOtherServer
	}
	if _, err := readVerdict(side); err != nil {
		return offer, err
	}
	c.stream.SendMark()
	b, err := readVerdict(side)
	if err != nil {
		return offer, err
	}
	return wire.ParseOffer(b)
}

// callAside announces a port, and connects from it.
func (c *connection) callAside(ctx context.Context) (*net.TCPConn, error) {
	port, release, err := socket.ReservePort(c.ends().dialer.Addr().Is4())
	if err != nil {
		return nil, err
	}
	defer release()
	if err := c.announce(ctx, port); !errors.Is(err, setup.Expected) {
		return nil, err
	}
	d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(addrPortOf(c.local).Addr(), port))}
	d.SetMultipathTCP(false)
	d.ControlContext = c.hook.then(func(_ string, raw syscall.RawConn) { _ = socket.UseReserved(raw) }) // or else the bind fails
	side, err := d.DialContext(ctx, "tcp", c.remote.String())
	if err != nil {
		return nil, err
	}
	return side.(*net.TCPConn), nil
}

// A verdict is a refusal or zero, a length, and that many bytes.
func writeVerdict(w io.Writer, refusal setup.Refusal, b []byte) error {
	_, err := w.Write(append([]byte{byte(refusal), byte(len(b))}, b...))
	return err
}

func readVerdict(r io.Reader) ([]byte, error) {
	var head [2]byte
	_, err := io.ReadFull(r, head[:])
	b := make([]byte, head[1])
	if err == nil {
		_, err = io.ReadFull(r, b)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("%w (%s)", refusedBy(setup.Busy), err.Error())
	case head[0] != 0:
		return nil, refusedBy(setup.Refusal(head[0]))
	}
	return b, nil
}

// announced is the listener's answer to an announcement. Without a port for a call, that only asks
// whether the connection is held back.
func (l *listener) announced(r setup.Request) setup.Refusal {
	from := r.Remote.Addr().WithZone("")
	c := l.find(ends{netip.AddrPortFrom(from, r.Claim.Port), unzoned(r.Local)})
	switch {
	case c == nil:
		return setup.Unknown
	case r.Claim.SidePort == 0 && l.demands():
		return setup.Expected
	case r.Claim.SidePort == 0:
		return setup.Unwilling
	}
	if refusal := c.refusal(RDMA); refusal != 0 {
		return refusal
	}
	caller := netip.AddrPortFrom(from, r.Claim.SidePort)
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.expected) >= maxAnnounced || l.expected[caller] != nil {
		return setup.Busy
	}
	l.expected[caller] = c
	go l.awaitCaller(caller, c)
	return setup.Expected
}

// awaitCaller takes the call from the kernel, if the program is not in Accept.
func (l *listener) awaitCaller(caller netip.AddrPort, c *connection) {
	for pause, start := 100*time.Microsecond, time.Now(); ; pause = min(2*pause, 20*time.Millisecond) {
		time.Sleep(pause)
		l.mu.Lock()
		waiting, attended := l.expected[caller] == c, l.inKernel
		if waiting && (time.Since(start) > stepLimit || l.closed) {
			delete(l.expected, caller)
		}
		l.mu.Unlock()
		if !waiting {
			return
		}
		if !attended {
			l.drain()
		}
	}
}

// takeCall reads nothing until it has seen the mark, so that any other client goes to Accept whole.
func (l *listener) takeCall(side *net.TCPConn, c *connection) {
	var sock socket.Socket
	sock.Init(side)
	for pause, start := 50*time.Microsecond, time.Now(); ; pause = min(2*pause, 20*time.Millisecond) {
		idle := sock.Idle()
		if sock.MarkArrived() {
			break
		}
		if !idle && sock.Void() { // the dialer has given up
			_ = side.Close()
			return
		}
		if !idle || time.Since(start) > holdLimit {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.enqueue(l.adopt(side))
			return
		}
		time.Sleep(pause)
	}
	defer side.Close()
	ctx, cancel := context.WithTimeout(context.Background(), stepLimit)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = side.Close() })()
	// The program may have asked for urgent data in line. meet finds a failure.
	if sock.ExpectMark() == nil {
		_, _ = sock.Read(make([]byte, 1), true)
	}
	if refusal := c.meet(ctx, side); refusal != 0 {
		l.noteRefused(addrPortOf(c.remote), RDMA, refusal)
		_ = writeVerdict(side, refusal, nil) // the dialer may be gone
	}
}

func (c *connection) meet(ctx context.Context, side *net.TCPConn) setup.Refusal {
	b := make([]byte, wire.GreetingSize+2*wire.AddrSize)
	_, _ = io.WriteString(side, wire.ListenerMagic) // the read finds a failure
	if _, err := io.ReadFull(side, b); err != nil {
		return setup.Busy
	}
	g, _, err := wire.ParseGreeting(b)
	switch addrs := wire.ParseAddrs(b[wire.GreetingSize:]); {
	case err != nil || c.ends() != ends{addrs[0], addrs[1]}:
		return setup.Unknown
	case g.Messages != c.backend.Messages:
		return setup.OtherKind
	case c.stream.Introduce(g.Secret) != nil:
		return setup.Unwilling
	case c.stream.AwaitMark(ctx, func() error { return writeVerdict(side, 0, nil) }) != nil:
		return setup.Busy
	}
	c.listener.name(c, g.Secret)
	offer := c.listener.offer(true)
	c.mu.Lock()
	c.offer = &offer
	c.mu.Unlock()
	_ = writeVerdict(side, 0, offer.Append(nil)) // the dialer may be gone
	return 0
}
