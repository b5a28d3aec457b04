package conn

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// The dialer's side of a tie; docs/protocol.md has the steps.
const (
	// secretLimit is how long after it began to connect a dialer may still write the secret.
	// By holdLimit, the listener would give those bytes to its program.
	secretLimit = holdLimit * 3 / 4
	// filterDelay is the least time that TCP gets to connect, where the dial can do without it.
	filterDelay = 500 * time.Millisecond
)

// A fastPath is the result of a handshake.
type fastPath struct {
	*setup.Path
	transport Transport
	secret    tie.Secret
}

// An untiedError says why a fast path could not be shown to have TCP's peer.
type untiedError string

func (e untiedError) Error() string { return string(e) }

const (
	errListenerCannotTie = untiedError("the listener there cannot tie its connections to TCP, so it may not be the server that TCP reaches; upgrade it, or list its network in " + envRDMANets)
	errOtherServer       = untiedError("the listener there did not get this dial's TCP connection, so it is not the server that TCP reaches, or is stalled; behind NAT or a service address, use the network \"sluice\"")
	errNoProof           = untiedError("the listener there did not prove that it has this dial's TCP connection")
)

// mustTie reports whether an untied path is of no use: its network is not listed, or the
// program's Control, which may forbid a dial, would never see a socket.
func (c *choice) mustTie(t Transport) bool {
	return t == RDMA && !covers(c.rdmaNets, c.target.Addr()) || c.tcpDialer.Control != nil || c.tcpDialer.ControlContext != nil
}

// mayUntie reports whether a path is good although TCP does not connect.
func (c *choice) mayUntie(t Transport) bool { return t == RDMA && !c.mustTie(t) }

// announce returns what the handshake says of the TCP connection. It holds a port for that
// until ctx ends. Only a listener that answers costs one.
func (c *choice) announce(ctx context.Context, p *fastPath, ep verbs.Endpoint) (setup.Bond, error) {
	if _, filtered := c.env.filtered.lookup(c.route(), c.env.now()); filtered && c.mayUntie(p.transport) {
		return setup.Bond{}, nil
	}
	// Any user can hold the name beside a plain server's port, and could delay its clients.
	if other, ok := errors.AsType[verbs.OtherUser](ep.Stranger()); ok {
		if uid, known := socket.ListenerUID(c.target); known && uid != other.Peer {
			return setup.Bond{}, fmt.Errorf("%w: the listener on shm runs as uid %d, and the one on TCP as uid %d", syscall.EACCES, other.Peer, uid)
		}
	}
	bond := setup.Bond{Kind: setup.Tie, Port: c.local.Port(), Digest: p.secret.Hash()}
	if ep.Stranger() != nil || c.mustTie(p.transport) {
		bond.Kind = setup.TieOnly
	}
	if bond.Port != 0 {
		return bond, nil
	}
	port, release, err := socket.ReservePort(c.target.Addr().Is4())
	if err != nil {
		return bond, err
	}
	context.AfterFunc(ctx, release)
	bond.Port = port
	return bond, nil
}

// complete makes a connection of a fast path, or else ends it. The connection may be the
// plain TCP one that was to be tied.
func (c *choice) complete(ctx context.Context, p *fastPath) (*Conn, error) {
	if p.Peer.Bond.Kind == setup.Untied || p.Own.Bond.Kind == setup.Untied {
		if p.Own.Bond.Kind != setup.TieOnly {
			return c.untied(p), nil
		}
		go p.Abort()
		return nil, c.remember(p, errListenerCannotTie)
	}

	started := time.Now()
	tcp, err := c.connectAnnounced(ctx, p)
	if err != nil {
		return c.withoutTCP(ctx, p, err)
	}
	if err := c.awaitHeld(ctx, p, tcp, started.Add(secretLimit)); err != nil {
		go p.Abort()
		if ctx.Err() != nil {
			_ = tcp.Close()
			return nil, ctx.Err()
		}
		c.fallbacks = append(c.fallbacks, fallbackFor(p.transport, c.remember(p, err)))
		return newTCPConn(c.network, tcp), nil
	}
	if err := c.showSecret(ctx, p, tcp); err != nil {
		go p.Abort()
		// No program is to read the secret, so the kernel must not go on sending it.
		_ = tcp.SetLinger(0)
		_ = tcp.Close()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return nil, c.remember(p, err)
	}
	return c.tied(p, tcp, c.target, 0), nil
}

// remember spares the next dials a tie that is bound to fail.
func (c *choice) remember(p *fastPath, err error) error {
	c.env.untieable(p.transport).skip(c.route(), fallbackFor(p.transport, err), c.env.now().Add(briefTTL))
	return err
}

func (c *choice) untied(p *fastPath) *Conn {
	return newStreamConn(c.network, p.transport, p.Path, c.settings, engine.Tie{})
}

func (c *choice) connectAnnounced(ctx context.Context, p *fastPath) (*net.TCPConn, error) {
	if c.mayUntie(p.transport) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, max(c.fallbackDelay, filterDelay))
		defer cancel()
	}
	d := c.tcpDialer
	d.SetMultipathTCP(false) // whose sockets lack options that package socket needs
	if c.local.Port() == 0 {
		local := net.TCPAddrFromAddrPort(c.local)
		local.Port = int(p.Own.Bond.Port)
		d.LocalAddr = local
	}
	d.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		switch own := &c.tcpDialer; {
		case c.local.Port() == 0 && socket.UseReserved(raw) != nil:
			return syscall.EADDRINUSE
		case own.ControlContext != nil:
			return own.ControlContext(ctx, network, address, raw)
		case own.Control != nil:
			return own.Control(network, address, raw)
		}
		return nil
	}
	tcp, err := d.DialContext(ctx, c.tcpNetwork, c.target.String())
	if err != nil {
		return nil, err
	}
	return tcp.(*net.TCPConn), nil
}

// withoutTCP follows a connect that failed with err.
func (c *choice) withoutTCP(ctx context.Context, p *fastPath, err error) (*Conn, error) {
	// Only the announced port may be at fault, so a plain dial is still worth making.
	portFailed := errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EINVAL) || setup.IsShortage(err)
	if c.mayUntie(p.transport) && !portFailed && ctx.Err() == nil {
		p.Send(tie.Untied())
		if expect(ctx, p, tie.Untied(), time.Now().Add(holdLimit)) {
			c.env.filtered.skip(c.route(), fallbackFor(TCP, err), c.env.now().Add(silenceTTL))
			return c.untied(p), nil
		}
	}
	go p.Abort()
	c.triedTCP = !portFailed
	return nil, err
}

// expect reports whether the next note is want, and comes in time.
func expect(ctx context.Context, p *fastPath, want tie.Note, deadline time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	note, err := p.Receive(ctx)
	return err == nil && bytes.Equal(note, want)
}

func (c *choice) awaitHeld(ctx context.Context, p *fastPath, tcp *net.TCPConn, deadline time.Time) error {
	p.Send(tie.Connected())
	if !expect(ctx, p, tie.Held(localOf(tcp), remoteOf(tcp)), deadline) || time.Now().After(deadline) {
		return errOtherServer
	}
	return nil
}

func (c *choice) showSecret(ctx context.Context, p *fastPath, tcp *net.TCPConn) error {
	if _, err := tcp.Write(p.secret[:]); err != nil {
		return fmt.Errorf("%w: %v", errNoProof, err) //nolint:errorlint // the next dial has its own
	}
	ep := p.Link.Endpoint()
	if !expect(ctx, p, tie.Proved(p.secret.Proof(tie.Listener, 0, ep.LocalAddr(), ep.RemoteAddr())), time.Now().Add(holdLimit)) {
		return errNoProof
	}
	return nil
}

// tied starts a connection whose fast path went to first, and has used the epochs up to epoch.
func (c *choice) tied(p *fastPath, tcp *net.TCPConn, first netip.AddrPort, epoch uint32) *Conn {
	t := engine.Tie{Conn: tcp}
	if p.transport != RDMA {
		return newStreamConn(c.network, p.transport, p.Path, c.settings, t)
	}
	r := &rejoin{attempt: c.attempt, secret: p.secret, host: remoteOf(tcp).Addr(), first: first, epoch: epoch, started: make(chan struct{})}
	t.Switched, t.Left = r.switched, r.left
	conn := newStreamConn(c.network, RDMA, p.Path, c.settings, t)
	r.c = engine.Of(conn)
	close(r.started)
	return conn
}
