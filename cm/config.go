package cm

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/message"
)

// Config holds the settings of a dialer or a listener. Zero means the default, and an
// invalid value makes Dial or Listen fail.
type Config struct {
	// MaxMessageSize is the largest message, from 1 byte to 256 MiB. A connection uses the
	// lesser of its two ends' values. The default is 1 MiB.
	MaxMessageSize int

	// HandshakeData is up to 16 bytes that the peer finds in [rcqp.QP.PeerData].
	HandshakeData []byte

	// Admit, if not nil, is asked by a listener about each request, with the dialer's
	// HandshakeData. An error rejects the request, and the
	// first 47 bytes of its text reach the dialer in a [RejectedError]. A reply that is not
	// nil takes the place of HandshakeData. Calls may overlap, and should return soon.
	Admit func(peer net.Addr, data []byte) (reply []byte, err error)

	// Backlog is how many connections may wait for Accept. A dial beyond it is refused.
	// The default is 1024.
	Backlog int

	// TrustPeers lets devices that cannot confine a key to one connection, which includes all of
	// iWARP, do transfers by themselves. Any peer of the device that guesses a key can then reach a
	// window, and on iWARP overwrite the target of a Read. Without it, the owner's library serves them.
	TrustPeers bool

	// Logger is as in conn.Config.
	Logger *slog.Logger

	// WindowSize is how many bytes of messages the peer may send ahead of Recv, from 1 KiB
	// to 1 GiB. Each counts 4 bytes more than its size. The default is 4 MiB, and it is
	// raised to hold two of the largest messages.
	WindowSize int

	// These are as in conn.Config. Transports applies to the network "sluice".
	Transports                    []conn.Transport
	LivenessTimeout, CloseTimeout time.Duration
	RecvDepth, SendDepth          int
	Poll                          string
	TrafficClass                  int
	Devices                       []string
	AckTimeout                    time.Duration

	carrier //nolint:unused // package backend reaches it through an interface
}

type carrier = backend.Carrier //nolint:unused // package backend reaches it through an interface

// settings is a Config that has been checked.
type settings struct {
	conn    conn.Config
	message message.Config
	backlog int
	admit   func(net.Addr, []byte) ([]byte, error)
	log     *slog.Logger
}

func (c *Config) settings(network string) (*settings, error) {
	if c == nil {
		c = new(Config)
	}
	if network != "rdma" && network != "shm" && network != "sluice" {
		return nil, fmt.Errorf("%w; use sluice, rdma or shm", net.UnknownNetworkError(network))
	}
	s := &settings{backlog: cmp.Or(c.Backlog, 1024), admit: c.Admit, log: cmp.Or(c.Logger, slog.New(slog.DiscardHandler))}
	s.conn = conn.Config{
		Transports: c.Transports, Logger: c.Logger, LivenessTimeout: c.LivenessTimeout, CloseTimeout: c.CloseTimeout,
		RecvDepth: c.RecvDepth, SendDepth: c.SendDepth, Poll: c.Poll, TrafficClass: c.TrafficClass, Devices: c.Devices, AckTimeout: c.AckTimeout,
	}
	set := backend.Of(c)
	set.Messages = true
	backend.Inject(&s.conn, set)

	maxSize, window := cmp.Or(c.MaxMessageSize, 1<<20), cmp.Or(c.WindowSize, 4<<20)
	s.message = message.Config{
		Own:        message.Hello{MaxSize: maxSize, Window: max(window, 2*(message.PrefixSize+maxSize)), Data: slices.Clone(c.HandshakeData)},
		TrustPeers: c.TrustPeers, CloseTimeout: cmp.Or(c.CloseTimeout, 10*time.Second),
	}
	return s, cmp.Or(
		backend.InRange("MaxMessageSize", maxSize, 1, message.MaxSize),
		backend.InRange("WindowSize", window, 1<<10, message.MaxWindow),
		backend.InRange("Backlog", s.backlog, 1, 1<<20),
		checkData("HandshakeData", c.HandshakeData),
	)
}

// newConfig returns that of one connection, without the peer's part.
func (s *settings) newConfig() message.Config {
	cfg := s.message
	cfg.Own.Token = rand.Uint32()
	return cfg
}

func checkData(name string, data []byte) error {
	if len(data) > message.MaxData {
		return fmt.Errorf("invalid %s: %d bytes, over %d; send the rest in a message", name, len(data), message.MaxData)
	}
	return nil
}
