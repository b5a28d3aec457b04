package conn

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Config holds the settings that dialers and listeners share. Zero means the
// default, and an invalid value makes the dial or the listen fail.
type Config struct {
	// Transports limits what the networks "tcp", "tcp4", "tcp6" and "sluice" may choose.
	// The order does not matter. The default is the list in the environment variable
	// SLUICE_TRANSPORTS, such as "rdma,tcp", and without that all of them. If that
	// variable is "off", Dial and Listen on "tcp" are those of package net. Without TCP, a
	// connection is made only on a fast path, and uses TCP only while that fails or is full.
	Transports []Transport

	// RDMANets are the networks where a "tcp" dial tries RDMA. AutoRDMANets adds every
	// subnet of this host's RDMA ports.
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

	// LivenessTimeout, if not zero, sets TCP's keep-alive so that an idle connection to a host
	// that is cut off ends after about this time, in whole seconds. A negative value turns
	// keep-alive off. It comes before a Dialer's or a ListenConfig's own fields for that.
	LivenessTimeout time.Duration

	// CloseTimeout bounds the wait of Close and CloseWrite for the kernel to take bytes that a
	// failed RDMA path did not deliver. The default is 10 seconds.
	CloseTimeout time.Duration

	// WindowSize, from 1 KiB to 1 GiB, has the effect of [Conn.SetReadBuffer] if it is under 4 MiB.
	// Otherwise the kernel chooses. Less than 64 KiB counts as that.
	WindowSize int

	// RecvDepth (3 to 64) and SendDepth (1 to 64) are the queue depths to ask the
	// device for. It may grant less. Both default to 16, or to 8 where less than 32 MiB
	// may be pinned. Each receive pins 4 KiB, and up to 68 KiB while bulk data flows.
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
	// packet again, from 1 ms to a minute. Eight such waits in a row end the path, as do
	// 3 seconds with no acknowledgement. The default is the value of SLUICE_RDMA_ACK_TIMEOUT,
	// such as "67ms", and without that one that suits the device.
	AckTimeout time.Duration

	carrier
}

// carrier lets tests replace the provider and the pool, and package cm say that it is that.
type carrier = backend.Carrier

// settings is a Config that has been checked, for one network.
type settings struct {
	network string
	allowed transports
	// greets says that the network is "sluice".
	greets bool
	// limitedBy is the setting that allowed comes from.
	limitedBy string
	rdmaNets  []netip.Prefix
	autoNets  bool
	log       *slog.Logger
	// tcpNetwork is the network of package net that has the same family.
	tcpNetwork string
	liveness   time.Duration
	window     int
	stream     stream.Config
	queues     link.Config
	backend    backend.Set
	fabric     verbs.Options

	// These are for a dial. hook is the program's Control, and bound says that it has set LocalAddr.
	// wary is as in setup.Config. A listener takes the dialer's word for that.
	hook        control
	bound, wary bool
}

// demands reports whether a connection is made only on a fast path.
func (s *settings) demands() bool { return !s.allowed.has(TCP) }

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

func (c *Config) settings(network string) (*settings, error) {
	set := backend.Of(&c.carrier)
	s := &settings{
		network: network, tcpNetwork: "tcp", backend: set, log: cmp.Or(c.Logger, silent), liveness: c.LivenessTimeout, window: c.WindowSize,
		queues: link.Config{RecvDepth: c.RecvDepth, SendDepth: c.SendDepth, Pool: set.MemoryPool()},
	}
	var pollErr, fabricErr, choiceErr error
	s.stream.CloseTimeout = cmp.Or(c.CloseTimeout, 10*time.Second)
	s.stream.Poll, pollErr = poller.ModeOf(c.Poll)
	s.fabric, fabricErr = backend.FabricOptions(c.TrafficClass, c.Devices, c.AckTimeout)
	switch network {
	case "rdma":
		s.allowed, s.limitedBy = only(RDMA), `the network "rdma"`
	case "shm":
		s.allowed, s.limitedBy = only(SHM), `the network "shm"`
	case "tcp", "tcp4", "tcp6":
		s.tcpNetwork, choiceErr = network, s.readChoices(c)
	case "sluice":
		s.greets, choiceErr = true, s.readChoices(c)
	default:
		return nil, fmt.Errorf("%w; use tcp, tcp4, tcp6, sluice, rdma, shm or unix", net.UnknownNetworkError(network))
	}
	if c.CloseTimeout < 0 {
		return nil, fmt.Errorf("invalid CloseTimeout %v: use a positive value, or zero for the default", c.CloseTimeout)
	}
	return s, cmp.Or(c.checkChoices(), pollErr, fabricErr, choiceErr,
		backend.InRange("WindowSize", cmp.Or(s.window, tunedWindow), 1<<10, 1<<30),
		backend.InRange("RecvDepth", cmp.Or(c.RecvDepth, link.DefaultDepth), link.MinRecvDepth, link.MaxDepth),
		backend.InRange("SendDepth", cmp.Or(c.SendDepth, link.DefaultDepth), link.MinSendDepth, link.MaxDepth),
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
	s.rdmaNets, s.autoNets = c.RDMANets, c.AutoRDMANets
	if len(s.rdmaNets) == 0 && !s.autoNets {
		s.rdmaNets, s.autoNets, netsErr = envNets()
	}
	return cmp.Or(transportsErr, netsErr)
}

func (s *settings) setupConfig() setup.Config {
	return setup.Config{
		Open:        func() (verbs.Provider, error) { return s.backend.OpenRDMA(s.fabric) },
		SomeDevices: s.fabric.Devices != "", Queues: s.queues, Wary: s.wary,
	}
}

// rdmaReaches reports whether RDMA can be tried for an address.
func (s *settings) rdmaReaches(ip netip.Addr) bool { return s.backend.Loopback || !ip.IsLoopback() }
