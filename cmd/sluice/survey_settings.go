package main

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A variable is one of Sluice's in the environment. No other's value is ever shown.
type variable struct {
	name string
	// yield clears the field that overrules it. It is nil for one with a check of its own.
	yield func(*conn.Config)
}

const envOrdering = "SLUICE_RDMA_RELAXED_ORDERING"

var variables = []variable{
	{"SLUICE_TRANSPORTS", func(c *conn.Config) { c.Transports = nil }},
	{"SLUICE_RDMA_NETS", func(c *conn.Config) { c.RDMANets = nil }},
	{"SLUICE_RDMA_TOS", func(c *conn.Config) { c.TrafficClass = 0 }},
	{"SLUICE_RDMA_DEVICES", func(c *conn.Config) { c.Devices = nil }},
	{"SLUICE_RDMA_ACK_TIMEOUT", func(c *conn.Config) { c.AckTimeout = 0 }},
	{envOrdering, nil},
	{"SLUICE_POLL", nil},
}

// validate has the library itself judge v alone. A dial checks its settings first, and
// then fails on an address without a port, so nothing is sent.
func (v variable) validate(ctx context.Context) error {
	d := conn.Dialer{Config: conn.Config{
		Transports: []conn.Transport{conn.TCP}, RDMANets: []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")},
		TrafficClass: 1, Devices: []string{"none"}, AckTimeout: time.Second, Poll: "auto",
	}}
	v.yield(&d.Config)
	_, err := d.DialContext(context.WithoutCancel(ctx), "tcp", "no port")
	if errors.As(err, new(*net.AddrError)) {
		return nil
	}
	return errors.Unwrap(err)
}

func (s *survey) checkSettings(ctx context.Context) {
	before := len(s.Checks)
	for _, v := range variables {
		value := os.Getenv(v.name)
		if value == "" {
			continue
		}
		s.Settings = append(s.Settings, v.name+"="+strconv.Quote(value))
		if v.yield == nil {
			continue
		}
		if err := v.validate(ctx); err != nil {
			s.Checks.add("settings", failed, "%v", err)
		}
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasPrefix(name, "SLUICE_") && !slices.ContainsFunc(variables, func(v variable) bool { return v.name == name }) {
			s.Checks.add("settings", warning, "Sluice does not read %s; check its spelling", name)
		}
	}
	switch {
	case len(s.Checks) > before:
	case s.Settings == nil:
		s.Checks.add("settings", good, "no SLUICE_ variable is set")
	default:
		s.Checks.add("settings", good, "%s", strings.Join(s.Settings, " "))
	}
	if turnedOff() {
		s.Checks.add("transports", warning, "SLUICE_TRANSPORTS is off, so programs on the network \"tcp\" get package net's own connections; unset it to use RDMA and shared memory")
	}
	s.checkOrdering()
}

func turnedOff() bool {
	return strings.EqualFold(strings.TrimSpace(os.Getenv("SLUICE_TRANSPORTS")), "off")
}

// fabricOptions are those of the environment, or the defaults if checkSettings finds a fault.
func fabricOptions() verbs.Options {
	options, _ := backend.FabricOptions(0, nil, 0)
	return options
}

func (s *survey) checkOrdering() {
	switch value := os.Getenv(envOrdering); strings.ToLower(strings.TrimSpace(value)) {
	case "", "on":
		s.Checks.add("ordering", good, "relaxed, on the cards and kernels that offer it; %s=off makes it strict", envOrdering)
	case "off":
		s.Checks.add("ordering", good, "strict, because %s is off; that can halve a fast card's throughput", envOrdering)
	default:
		s.Checks.add("ordering", failed, "invalid %s %q: use on or off", envOrdering, value)
	}
}
