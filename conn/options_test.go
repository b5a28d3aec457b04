//go:build linux

package conn_test

import (
	"errors"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
)

// Each case starts from a configuration that would give the opposite outcome. The
// cases mostly wait, so they run side by side.
func TestKeepAliveSettersControlLiveness(t *testing.T) {
	checkLeaksOnHost(t)
	const off = -1
	short := shortLiveness()
	quick := func(enable bool) net.KeepAliveConfig {
		return net.KeepAliveConfig{Enable: enable, Idle: 60 * time.Millisecond, Interval: 20 * time.Millisecond, Count: 3}
	}
	var running sync.WaitGroup
	for name, tc := range map[string]struct {
		configured time.Duration
		set        func(duplex) error
		dropped    bool
	}{
		"SetKeepAlive turns it off": {short, func(c duplex) error { return c.SetKeepAlive(false) }, false},
		"SetKeepAlive turns it on": {off, func(c duplex) error {
			return errors.Join(c.SetKeepAliveConfig(quick(false)), c.SetKeepAlive(true))
		}, true},
		"SetKeepAlivePeriod lengthens it": {short, func(c duplex) error { return c.SetKeepAlivePeriod(time.Hour) }, false},
		"SetKeepAlivePeriod does not turn it on": {short, func(c duplex) error {
			return errors.Join(c.SetKeepAlive(false), c.SetKeepAlivePeriod(0))
		}, false},
		"SetKeepAliveConfig turns it off": {short, func(c duplex) error { return c.SetKeepAliveConfig(quick(false)) }, false},
		"SetKeepAliveConfig turns it on":  {off, func(c duplex) error { return c.SetKeepAliveConfig(quick(true)) }, true},
		"SetKeepAliveConfig shortens it":  {time.Hour, func(c duplex) error { return c.SetKeepAliveConfig(quick(true)) }, true},
		"SetKeepAliveConfig lengthens it": {short, func(c duplex) error {
			return c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Hour})
		}, false},
	} {
		running.Go(func() {
			t.Run(name, func(t *testing.T) {
				client, server := newFaultyStack(t, faulty.Profile{}), newFaultyStack(t, faulty.Profile{})
				client.config = conn.Config{LivenessTimeout: tc.configured, CloseTimeout: moment}
				server.config = conn.Config{LivenessTimeout: off, CloseTimeout: moment}
				c, _ := connect(t, client.stack, server.stack)
				server.Endpoints()[0].Silence()
				noError(t, tc.set(c))
				if tc.dropped {
					wantError(t, readError(c), syscall.ECONNRESET, "liveness timeout of 120ms")
					return
				}
				noError(t, c.SetReadDeadline(time.Now().Add(2*short)))
				wantTimeout(t, readError(c), "read")
			})
		})
	}
	running.Wait()
}

func TestKeepAliveConfigAsALivenessTimeout(t *testing.T) {
	const s = time.Second
	for config, want := range map[net.KeepAliveConfig]time.Duration{
		{}:                                   0,
		{Idle: -1, Interval: -1, Count: -1}:  0,
		{Idle: s}:                            16 * s,
		{Idle: s, Interval: 2 * s}:           16 * s,
		{Interval: 2 * s, Count: 3}:          21 * s,
		{Idle: s, Interval: 2 * s, Count: 3}: 7 * s,
	} {
		if got := conn.LivenessOf(config); got != want {
			t.Errorf("%+v gives %v, want %v", config, got, want)
		}
	}
}
