package conn

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Config holds the settings that dialers and listeners share. Zero means the
// default, and an invalid value makes the dial or the listen fail. The settings
// from LivenessTimeout on do not apply to plain TCP.
type Config struct {
	// Transports limits what the networks "tcp", "tcp4", "tcp6" and "sluice" may choose.
	// The order does not matter. The default is the list in the environment variable
	// SLUICE_TRANSPORTS, such as "rdma,tcp", and without that all of them. If that
	// variable is "off", Dial and Listen on "tcp" are those of package net.
	Transports []Transport

	// RDMANets are the networks where a "tcp" dial tries RDMA, also to a listener that cannot
	// prove itself by a tie. Any user of a host can hold the RDMA port beside a plain server's
	// TCP port, so list only hosts that you trust. AutoRDMANets adds every subnet of this
	// host's RDMA ports, for tied connections alone.
	//
	// If neither is set, the list in SLUICE_RDMA_NETS stands for them, such as "10.1.0.0/16"
	// or "auto". Without that there is none; or every network, if TCP is not allowed. A
	// listener does not use them, and nor does the network "sluice".
	RDMANets     []netip.Prefix
	AutoRDMANets bool

	// Logger, if not nil, is told of new connections and listeners (at level Debug),
	// fallbacks, and transports and paths gained (Info), and refused and lost connections,
	// and transports and paths lost (Warn).
	Logger *slog.Logger

	// LivenessTimeout is how soon a silent peer becomes an error. An idle peer is
	// pinged, and a pause of under half this time never ends a connection. The
	// default is 30 seconds, the least is 60 ms, and a negative value turns it off.
	LivenessTimeout time.Duration

	// CloseTimeout bounds a close: the wait of Close or CloseWrite for the last bytes to
	// leave the process, and what goes on in the background. The default is 10 seconds.
	CloseTimeout time.Duration

	// WindowSize is how many bytes the peer may send ahead of Read, from 1 KiB to
	// 1 GiB. It takes memory only as they arrive. The default is 4 MiB.
	WindowSize int

	// RecvDepth (3 to 64) and SendDepth (1 to 64) are the queue depths to ask the
	// device for. It may grant less. Both default to 16. Each receive pins 2 KiB,
	// and up to 68 KiB while bulk data flows.
	RecvDepth, SendDepth int

	// Poll says whether a goroutine that waits for the peer spins first: "auto" while that
	// pays and the CPU quota allows it, "always" for the lowest latency at any cost in CPU
	// time, or "never". The default is the value of SLUICE_POLL, and without that "auto".
	Poll string

	// TrafficClass is the byte that IP calls TOS, such as 104 for DSCP 26. RoCE needs it to
	// reach a fabric's lossless queue, and the dialer's value serves both directions. The
	// default is the value of SLUICE_RDMA_TOS, and without that the host's own.
	TrafficClass int

	// Devices names the RDMA devices to use, or if the first name has a leading ^, those to
	// leave alone. The default is the list in SLUICE_RDMA_DEVICES, and without that all.
	Devices []string

	// AckTimeout is how long an RDMA device waits for an acknowledgement before it sends a
	// packet again, from 1 ms to a minute. Eight such waits in a row end the path. The
	// default is the value of SLUICE_RDMA_ACK_TIMEOUT, such as "67ms", and without that one
	// that suits the device.
	AckTimeout time.Duration

	carrier
}

// carrier lets tests replace the providers and the pool, through backend.Inject.
type carrier = backend.Carrier

// settings is a Config that has been checked, for one network.
type settings struct {
	allowed transports
	// demanded is the transport that the network names, if it names one.
	demanded Transport
	// upgrades says that the network is "sluice".
	upgrades bool
	// limitedBy is the setting that allowed comes from.
	limitedBy string
	rdmaNets  []netip.Prefix
	autoNets  bool
	log       *slog.Logger
	// tcpNetwork is the network of package net that has the same family.
	family     setup.Family
	tcpNetwork string
	engine     engine.Config
	backend    backend.Set
	fabric     verbs.Options
}

var silent = slog.New(slog.DiscardHandler)

// passesThrough reports whether a network is left to package net.
func (c *Config) passesThrough(network string) bool {
	switch network {
	case "unix", "unixgram", "unixpacket":
		return true
	case "tcp", "tcp4", "tcp6":
		return len(c.Transports) == 0 && envSaysOff()
	}
	return false
}

func (c *Config) settings(network string, keepAlive time.Duration, keepAliveConfig net.KeepAliveConfig) (*settings, error) {
	set := backend.Of(&c.carrier)
	s := &settings{backend: set, family: setup.AnyFamily, tcpNetwork: "tcp", log: cmp.Or(c.Logger, silent)}
	var err, fabricErr error
	s.fabric, fabricErr = backend.FabricOptions(c.TrafficClass, c.Devices, c.AckTimeout)
	s.engine, err = engine.Settings{
		LivenessTimeout: cmp.Or(c.LivenessTimeout, livenessFor(keepAlive, keepAliveConfig)), CloseTimeout: c.CloseTimeout,
		WindowSize: c.WindowSize, RecvDepth: c.RecvDepth, SendDepth: c.SendDepth, Poll: c.Poll,
	}.Config(set.MemoryPool())
	err = cmp.Or(c.checkChoices(), err, fabricErr)
	switch network {
	case "rdma":
		s.allowed, s.demanded = only(RDMA), RDMA
	case "shm":
		s.allowed, s.demanded = only(SHM), SHM
	case "tcp", "tcp4", "tcp6":
		s.family, s.tcpNetwork = setup.Family("ip"+network[3:]), network
		err = cmp.Or(err, s.readChoices(c))
	case "sluice":
		s.upgrades = true
		err = cmp.Or(err, s.readChoices(c))
	default:
		return nil, fmt.Errorf("%w; use tcp, tcp4, tcp6, sluice, rdma, shm or unix", net.UnknownNetworkError(network))
	}
	return s, err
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
	s.rdmaNets, s.autoNets = c.RDMANets, c.AutoRDMANets
	if len(s.rdmaNets) == 0 && !s.autoNets {
		s.rdmaNets, s.autoNets, netsErr = envNets()
	}
	return cmp.Or(transportsErr, netsErr)
}

// setupConfig returns the settings for connections on t, which is RDMA or SHM.
func (s *settings) setupConfig(t Transport) setup.Config {
	cfg := s.engine.Setup(nil).On(s.backend, t == RDMA, s.fabric)
	cfg.NoIWARP = s.allowed.has(TCP) && !s.upgrades
	if t == SHM && (s.allowed.has(TCP) || s.upgrades) {
		cfg.Open = s.backend.OpenSHMForTies
	}
	return cfg
}
