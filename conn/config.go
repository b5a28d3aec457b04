package conn

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// Config holds the settings that dialers and listeners share. Zero means the
// default, and an invalid value makes the dial or the listen fail. Apart from
// Transports, the settings do not apply to plain TCP.
type Config struct {
	// Transports limits what the networks "tcp", "tcp4" and "tcp6" may choose.
	// The default is all of them. The order does not matter.
	Transports []Transport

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
	// ipNetwork is "ip", "ip4" or "ip6", and tcpNetwork its counterpart.
	ipNetwork, tcpNetwork string
	stream                stream.Config
	queues                rcqp.Config
}

func (c *Config) settings(ctx context.Context, network string) (*settings, error) {
	s := &settings{
		ipNetwork: "ip", tcpNetwork: "tcp",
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
	chosen, err := c.allowedTransports()
	switch network {
	case "rdma":
		s.allowed = only(RDMA)
	case "shm":
		s.allowed = only(SHM)
	case "tcp", "tcp4", "tcp6":
		s.allowed, s.ipNetwork, s.tcpNetwork = chosen, "ip"+network[3:], network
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

func (c *Config) allowedTransports() (set transports, err error) {
	for _, t := range c.Transports {
		if !anyTransport.has(t) {
			return 0, fmt.Errorf("invalid Transports: %v is not conn.RDMA, conn.SHM or conn.TCP", t)
		}
		set |= only(t)
	}
	return cmp.Or(set, anyTransport), nil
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
	return cm.Config{Provider: provider, Queues: s.queues, Window: s.stream.Window, NoIWARP: s.allowed.has(TCP)}, err
}
