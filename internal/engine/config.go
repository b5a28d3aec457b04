package engine

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// DefaultLiveness is the liveness timeout, unless it is configured.
	DefaultLiveness = 30 * time.Second
	// MinLiveness keeps an honest peer's pings far from counting as a flood.
	MinLiveness = 60 * time.Millisecond

	// SmallFrame is the size of the frames that need no borrowed memory, and FrameSize
	// the payload that is sure to fit a large one.
	SmallFrame = link.SmallSize
	FrameSize  = stream.FrameSize

	envPoll = "SLUICE_POLL"
)

// unread is the process's budget for bytes that have arrived and that nobody has read.
var unread = stream.NewBudget(128 << 20)

// Settings are the fields that the public Configs share, as the user gave them.
type Settings struct {
	LivenessTimeout, CloseTimeout    time.Duration
	WindowSize, RecvDepth, SendDepth int
	Poll                             string
}

// Config holds a connection's settings, checked and with the defaults filled in.
type Config struct {
	Stream stream.Config
	Queues link.Config
	// Messages is this end's part of the handshake for a message connection, or nil.
	Messages *setup.Messages
	// TrustPeers allows such a connection windows that the device cannot confine.
	TrustPeers bool
	// Liveness is how long the peer may be silent. Negative turns it off.
	Liveness, CloseTimeout time.Duration
	Poll                   poller.Mode
	Poller                 *poller.Poller
	// Tie is zero for an untied connection.
	Tie Tie
	// Lost, if set, is told why a connection ended other than by a Close. It is
	// called on a goroutine of its own.
	Lost func(error)
}

// Config checks the settings, for connections that take their buffers from p.
func (s Settings) Config(p *pool.Pool) (Config, error) {
	mode, err := PollMode(s.Poll)
	c := Config{
		Stream:   stream.Config{Window: cmp.Or(s.WindowSize, 4<<20), Budget: unread},
		Queues:   link.Config{RecvDepth: cmp.Or(s.RecvDepth, link.DefaultDepth), SendDepth: cmp.Or(s.SendDepth, link.DefaultDepth), Pool: p},
		Liveness: cmp.Or(s.LivenessTimeout, DefaultLiveness), CloseTimeout: cmp.Or(s.CloseTimeout, 10*time.Second),
		Poll: mode, Poller: poller.Default(),
	}
	if c.Liveness > 0 && c.Liveness < MinLiveness {
		return c, fmt.Errorf("invalid LivenessTimeout %v: use at least %v, or a negative value to turn it off", c.Liveness, MinLiveness)
	}
	if c.CloseTimeout < 0 {
		return c, fmt.Errorf("invalid CloseTimeout %v: use a positive value, or zero for the default", c.CloseTimeout)
	}
	return c, cmp.Or(err,
		InRange("WindowSize", c.Stream.Window, stream.MinWindow, stream.MaxWindow),
		InRange("RecvDepth", c.Queues.RecvDepth, link.MinRecvDepth, link.MaxDepth),
		InRange("SendDepth", c.Queues.SendDepth, link.MinSendDepth, link.MaxDepth),
	)
}

// PollMode reads the Poll field of a Config, or if that is empty, the environment.
func PollMode(field string) (poller.Mode, error) {
	name := "Poll"
	if field == "" {
		name, field = envPoll, os.Getenv(envPoll)
	}
	mode, err := poller.ParseMode(field)
	if err != nil {
		return mode, fmt.Errorf("invalid %s: %w", name, err)
	}
	return mode, nil
}

// InRange checks a setting.
func InRange(name string, value, least, most int) error {
	if value < least || value > most {
		return fmt.Errorf("invalid %s %d: use %d to %d, or zero for the default", name, value, least, most)
	}
	return nil
}

// Setup returns what the handshake of such a connection needs.
func (c *Config) Setup(p verbs.Provider) setup.Config {
	return setup.Config{Provider: p, Queues: c.Queues, Window: c.Stream.FirstWindow(), Messages: c.Messages}
}
