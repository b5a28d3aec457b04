package conn

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// Config holds the settings that dialers and listeners share. Zero means the
// default, and an invalid value makes the dial or the listen fail. The settings
// from LivenessTimeout on do not apply to plain TCP.
type Config struct {
	// Transports limits what the networks "tcp", "tcp4" and "tcp6" may choose.
	// The order does not matter. The default is the list in the environment variable
	// SLUICE_TRANSPORTS, such as "rdma,tcp", and without that all of them.
	Transports []Transport

	// RDMANets are the networks where a "tcp" dial tries RDMA. Any user of a host
	// can hold the RDMA port beside a plain server's TCP port, so list only hosts
	// that you trust. The default is the list in SLUICE_RDMA_NETS, such as
	// "10.1.0.0/16", and without that none; or every network, if TCP is not allowed.
	// A listener does not use it.
	RDMANets []netip.Prefix

	// Logger, if not nil, is told of new connections and listeners (at level Debug),
	// fallbacks (Info), and refused and lost connections (Warn).
	Logger *slog.Logger

	// LivenessTimeout is how soon a silent peer becomes an error. An idle peer is
	// pinged, and a pause of under half this time never ends a connection. The
	// default is 30 seconds, the least is 60 ms, and a negative value turns it off.
	LivenessTimeout time.Duration

	// CloseTimeout is how long Close waits for the peer's library to acknowledge
	// the last bytes. The default is 10 seconds.
	CloseTimeout time.Duration

	// WindowSize is how many bytes the peer may send ahead of Read, from 1 KiB to
	// 1 GiB. It takes memory only as they arrive. The default is 4 MiB.
	WindowSize int

	// RecvDepth (3 to 64) and SendDepth (1 to 64) are the queue depths to ask the
	// device for. It may grant less. Both default to 16. Each receive pins 2 KiB,
	// and up to 68 KiB while bulk data flows.
	RecvDepth, SendDepth int
}

// settings is a Config that has been checked, for one network.
type settings struct {
	allowed transports
	// demanded is the transport that the network names, if it names one.
	demanded Transport
	// limitedBy is the setting that allowed comes from.
	limitedBy string
	rdmaNets  []netip.Prefix
	log       *slog.Logger
	// ipNetwork is "ip", "ip4" or "ip6", and tcpNetwork its counterpart.
	ipNetwork, tcpNetwork string
	stream                stream.Config
	queues                rcqp.Config
}

var silent = slog.New(slog.DiscardHandler)

func (c *Config) settings(ctx context.Context, network string) (*settings, error) {
	s := &settings{
		ipNetwork: "ip", tcpNetwork: "tcp", log: cmp.Or(c.Logger, silent),
		stream: stream.Config{
			Window:       cmp.Or(c.WindowSize, 4<<20),
			Liveness:     cmp.Or(c.LivenessTimeout, stream.DefaultLiveness),
			CloseTimeout: cmp.Or(c.CloseTimeout, 10*time.Second),
		},
		queues: rcqp.Config{
			RecvDepth: cmp.Or(c.RecvDepth, rcqp.DefaultDepth),
			SendDepth: cmp.Or(c.SendDepth, rcqp.DefaultDepth),
			Pool:      backend.Pool(ctx),
		},
	}
	err := c.checkChoices()
	switch network {
	case "rdma":
		s.allowed, s.demanded = only(RDMA), RDMA
	case "shm":
		s.allowed, s.demanded = only(SHM), SHM
	case "tcp", "tcp4", "tcp6":
		s.ipNetwork, s.tcpNetwork = "ip"+network[3:], network
		err = cmp.Or(err, s.readChoices(c))
	default:
		return nil, fmt.Errorf("%w; use tcp, tcp4, tcp6, rdma or shm", net.UnknownNetworkError(network))
	}
	return s, cmp.Or(err,
		inRange("WindowSize", s.stream.Window, cm.MinWindow, cm.MaxWindow),
		inRange("RecvDepth", s.queues.RecvDepth, rcqp.MinRecvDepth, rcqp.MaxDepth),
		inRange("SendDepth", s.queues.SendDepth, rcqp.MinSendDepth, rcqp.MaxDepth),
		c.checkTimeouts(),
	)
}

func (c *Config) checkChoices() error {
	for _, t := range c.Transports {
		if !anyTransport.has(t) {
			return fmt.Errorf("invalid Transports: %v is not conn.RDMA, conn.SHM or conn.TCP", t)
		}
	}
	for i, n := range c.RDMANets {
		if !n.IsValid() {
			return fmt.Errorf("invalid RDMANets[%d]: make it with netip.ParsePrefix", i)
		}
	}
	return nil
}

// readChoices takes from the environment what c leaves open.
func (s *settings) readChoices(c *Config) error {
	var transportsErr, netsErr error
	s.limitedBy = "Config.Transports"
	for _, t := range c.Transports {
		s.allowed |= only(t)
	}
	if s.allowed == 0 {
		s.limitedBy = envTransports
		s.allowed, transportsErr = envTransportSet()
	}
	s.allowed = cmp.Or(s.allowed, anyTransport)
	if s.rdmaNets = c.RDMANets; len(s.rdmaNets) == 0 {
		s.rdmaNets, netsErr = envNets()
	}
	return cmp.Or(transportsErr, netsErr)
}

func (c *Config) checkTimeouts() error {
	if t := c.LivenessTimeout; t > 0 && t < stream.MinLiveness {
		return fmt.Errorf("invalid LivenessTimeout %v: use at least %v, or a negative value to turn it off", t, stream.MinLiveness)
	}
	if c.CloseTimeout < 0 {
		return fmt.Errorf("invalid CloseTimeout %v: use a positive value, or zero for the default", c.CloseTimeout)
	}
	return nil
}

func inRange(name string, value, least, most int) error {
	if value < least || value > most {
		return fmt.Errorf("invalid %s %d: use %d to %d, or zero for the default", name, value, least, most)
	}
	return nil
}

// cmConfig returns the settings for connections on t, which is RDMA or SHM.
func (s *settings) cmConfig(ctx context.Context, t Transport) (cm.Config, error) {
	open := backend.SHM
	if t == RDMA {
		open = backend.RDMA
	}
	provider, err := open(ctx)
	return cm.Config{Provider: provider, Queues: s.queues, Window: stream.FirstWindow(s.stream.Window), NoIWARP: s.allowed.has(TCP)}, err
}
