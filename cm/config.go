package cm

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/setup"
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
	// HandshakeData, before anything is set up for it. An error rejects the request, and the
	// first 47 bytes of its text reach the dialer in a [RejectedError]. A reply that is not
	// nil takes the place of HandshakeData. Calls may overlap, and should return soon.
	Admit func(peer net.Addr, data []byte) (reply []byte, err error)

	// Backlog is how many connections may wait for Accept. A dial beyond it is refused.
	// The default is 1024.
	Backlog int

	// TrustPeers allows Expose and Read on devices that cannot confine a key to one
	// connection, which includes all of iWARP. Any peer of the device that guesses a key
	// can then read a window, and on iWARP overwrite the target of a Read.
	TrustPeers bool

	// Logger, if not nil, is warned of refused and lost connections, and of a listener
	// that has lost its device.
	Logger *slog.Logger

	// WindowSize is how many bytes of messages the peer may send ahead of Recv, from 1 KiB
	// to 1 GiB. Each counts 4 bytes more than its size. The default is 4 MiB, and it is
	// raised to hold two of the largest messages.
	WindowSize int

	// These are as in conn.Config.
	LivenessTimeout, CloseTimeout time.Duration
	RecvDepth, SendDepth          int
	Poll                          string
	TrafficClass                  int
	Devices                       []string
	AckTimeout                    time.Duration

	carrier //nolint:unused // package backend reaches it through an interface
}

type carrier = backend.Carrier //nolint:unused // package backend reaches it through an interface

// settings is a Config that has been checked, for one network.
type settings struct {
	network string
	engine  engine.Config
	setup   setup.Config
	backlog int
	log     *slog.Logger
}

func (c *Config) settings(network string) (*settings, error) {
	if c == nil {
		c = new(Config)
	}
	set := backend.Of(c)
	fabric, fabricErr := backend.FabricOptions(c.TrafficClass, c.Devices, c.AckTimeout)
	if network != "rdma" && network != "shm" {
		return nil, fmt.Errorf("%w; use rdma or shm", net.UnknownNetworkError(network))
	}
	s := &settings{network: network, backlog: cmp.Or(c.Backlog, 1024), log: cmp.Or(c.Logger, slog.New(slog.DiscardHandler))}
	maxSize := cmp.Or(c.MaxMessageSize, 1<<20)
	var err error
	s.engine, err = engine.Settings{
		LivenessTimeout: c.LivenessTimeout, CloseTimeout: c.CloseTimeout,
		WindowSize: c.WindowSize, RecvDepth: c.RecvDepth, SendDepth: c.SendDepth, Poll: c.Poll,
	}.Config(set.MemoryPool())
	err = cmp.Or(err, fabricErr,
		engine.InRange("MaxMessageSize", maxSize, 1, message.MaxSize),
		engine.InRange("Backlog", s.backlog, 1, 1<<20),
		checkData("HandshakeData", c.HandshakeData),
	)
	if err != nil {
		return nil, err
	}
	s.engine.Messages = &setup.Messages{MaxSize: maxSize, Data: slices.Clone(c.HandshakeData)}
	s.engine.Stream.Unit, s.engine.TrustPeers = message.PrefixSize+maxSize, c.TrustPeers

	s.setup = s.engine.Setup(nil).On(set, network == "rdma", fabric)
	if admit := c.Admit; admit != nil {
		s.setup.Screen = func(peer netip.AddrPort, data []byte) ([]byte, error) {
			reply, err := admit(net.TCPAddrFromAddrPort(peer), slices.Clone(data))
			return slices.Clone(reply), cmp.Or(err, checkData("reply of Admit", reply))
		}
	}
	return s, nil
}

func checkData(name string, data []byte) error {
	if len(data) > setup.MaxData {
		return fmt.Errorf("invalid %s: %d bytes, over %d; send the rest in a message", name, len(data), setup.MaxData)
	}
	return nil
}
