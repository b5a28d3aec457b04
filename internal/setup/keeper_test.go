package setup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A host is a provider whose devices and addresses a test changes.
type host struct {
	verbs.Provider
	mu    sync.Mutex
	ports map[string]verbs.PortInfo
	// addrs gives each address's device, which need not exist.
	addrs    map[string]string
	excluded string
	bindErr  error
	// onTCP is how many of the next Listens find that TCP has the port.
	onTCP int
	held  map[*hostListener]bool
	// opened counts the calls that would open a device.
	opened int
	news   []error
}

func newHost(t *testing.T, addrs map[string]string, devices ...string) *host {
	h := &host{ports: map[string]verbs.PortInfo{}, addrs: addrs, held: map[*hostListener]bool{}}
	for _, name := range devices {
		h.plug(name)
	}
	original := hostAddrs
	t.Cleanup(func() { hostAddrs = original })
	hostAddrs = func() (all []netip.Addr, _ error) {
		h.mu.Lock()
		defer h.mu.Unlock()
		for addr := range h.addrs {
			all = append(all, netip.MustParseAddr(addr))
		}
		return all, nil
	}
	return h
}

func (h *host) plug(name string) {
	h.ports[name] = verbs.PortInfo{Device: name, State: verbs.PortActive, MTU: 1024, IWARP: name == "iwarp"}
}

// change applies f, and lets a few seconds of the test's clock pass.
func (h *host) change(f func()) {
	h.mu.Lock()
	f()
	h.mu.Unlock()
	<-time.After(3 * time.Second)
	synctest.Wait()
}

func (h *host) Devices() ([]string, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Keys(h.ports)), nil
}

func (h *host) Query(name string) (verbs.DeviceInfo, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.opened++
	port := h.ports[name]
	return verbs.DeviceInfo{Limits: verbs.Limits{IWARP: port.IWARP}, Ports: []verbs.PortInfo{port}}, nil
}

func (h *host) Bind(addr netip.AddrPort, _ bool) (verbs.Listener, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.opened++
	l := &hostListener{host: h, addr: addr, device: h.addrs[addr.Addr().String()]}
	switch _, exists := h.ports[l.device]; {
	case h.bindErr != nil:
		return nil, h.bindErr
	case addr.Addr().IsUnspecified():
	case !exists:
		return nil, syscall.EADDRNOTAVAIL
	case l.device == h.excluded:
		return nil, verbs.ErrExcluded
	}
	if addr.Port() == 0 {
		l.addr = netip.AddrPortFrom(addr.Addr(), uint16(7000+len(h.held)))
	}
	h.held[l] = true
	return l, nil
}

type hostListener struct {
	*host
	addr    netip.AddrPort
	device  string
	handler verbs.ListenHandler
}

func (l *hostListener) Addr() netip.AddrPort { return l.addr }

func (l *hostListener) Port() (verbs.PortInfo, bool, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ports[l.device], l.device != "", nil
}

func (l *hostListener) Listen(h verbs.ListenHandler) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.onTCP > 0 {
		l.onTCP--
		return syscall.EADDRINUSE
	}
	l.handler = h
	return nil
}

func (l *hostListener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.held, l)
	return nil
}

// keep starts a Keeper whose first try must give first, and which must leave nothing bound.
func (h *host) keep(t *testing.T, address string, cfg Config, first error) *Keeper {
	t.Helper()
	cfg.Provider = h
	cfg.Changed = func(_ netip.AddrPort, err error) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.news = append(h.news, err)
	}
	k, err := Keep(context.Background(), netip.MustParseAddrPort(address), AnyFamily, cfg, nil)
	t.Cleanup(func() {
		k.Close()
		if len(h.held) > 0 {
			t.Errorf("Close left %v", h.held)
		}
	})
	if !errors.Is(err, first) {
		t.Fatalf("the first try gave %v, want %v", err, first)
	}
	return k
}

func (h *host) want(t *testing.T, k *Keeper, err error, bindings ...string) {
	t.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	var got []string
	for l := range h.held {
		got = append(got, fmt.Sprint(l.addr, l.device))
	}
	slices.Sort(got)
	if !slices.Equal(got, bindings) || !errors.Is(k.Err(), err) {
		t.Fatalf("it holds %q and says %v; want %q and %v", got, k.Err(), bindings, err)
	}
}

func (h *host) wantNews(t *testing.T, news ...error) {
	t.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	if !slices.EqualFunc(h.news, news, errors.Is) {
		t.Errorf("it announced %v, want %v", h.news, news)
	}
}

func TestKeeperWaitsForADeviceAndFollowsItsAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHost(t, map[string]string{"192.0.2.1": "a"})
		k := h.keep(t, "192.0.2.1:80", Config{}, probe.ErrNoDevice)
		<-time.After(time.Hour)
		h.change(func() { h.plug("a") })
		h.want(t, k, nil, "192.0.2.1:80a")

		h.change(func() { h.plug("b"); h.addrs["192.0.2.1"] = "b" })
		h.want(t, k, nil, "192.0.2.1:80b")

		h.change(func() { h.plug("c"); h.ports["b"] = verbs.PortInfo{Device: "b", State: verbs.PortDown} })
		h.want(t, k, syscall.ENETDOWN, "192.0.2.1:80b")
		h.change(func() { h.plug("b") })
		h.want(t, k, nil, "192.0.2.1:80b")
		h.wantNews(t, nil, syscall.ENETDOWN, nil)
	})
}

func TestKeeperRetriesAFailedBindWithinSeconds(t *testing.T) {
	for _, failure := range []error{syscall.EADDRINUSE, syscall.EMFILE} {
		synctest.Test(t, func(t *testing.T) {
			h := newHost(t, nil, "a")
			h.bindErr = failure
			k := h.keep(t, "[::]:80", Config{}, failure)
			<-time.After(10 * time.Minute)
			h.change(func() { h.bindErr = nil })
			h.want(t, k, nil, "[::]:80")
			h.wantNews(t, nil)
		})
	}
}

func TestKeepPicksAnotherPortIfTCPHasTheFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHost(t, map[string]string{"192.0.2.1": "iwarp"}, "iwarp")
		h.onTCP = portTries - 1
		h.want(t, h.keep(t, "192.0.2.1:0", Config{}, nil), nil, "192.0.2.1:7000iwarp")
	})
}

func TestKeeperBindsTheSamePortAfterAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHost(t, map[string]string{"192.0.2.1": "a"}, "a")
		k := h.keep(t, "192.0.2.1:0", Config{}, nil)
		h.change(func() {
			h.addrs["192.0.2.1"] = "b"
			h.ports["b"] = verbs.PortInfo{Device: "b", State: verbs.PortActive, MTU: 1024}
			for l := range h.held {
				l.handler.Failed(syscall.ENODEV)
			}
		})
		h.want(t, k, nil, "192.0.2.1:7000b")
		h.wantNews(t, syscall.ENODEV, nil)
	})
}

func TestKeeperAtRestOpensFewDevices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHost(t, nil, "a")
		h.keep(t, "[::]:80", Config{}, nil)
		<-time.After(10 * time.Minute)
		h.change(func() {
			// The real host's links may change meanwhile, which costs a dozen each time.
			if h.opened > 100 {
				t.Errorf("it opened a device %d times in 600 glances", h.opened)
			}
		})
	})
}

func TestWildcardLeavesDevicesAlone(t *testing.T) {
	for other, cfg := range map[string]Config{"iwarp": {NoIWARP: true}, "excluded": {SomeDevices: true}} {
		synctest.Test(t, func(t *testing.T) {
			h := newHost(t, map[string]string{"127.0.0.1": "a", "192.0.2.1": "a", "2001:db8::1": "a", "192.0.2.2": other, "192.0.2.3": "b"}, "a", other)
			h.excluded = "excluded"
			k := h.keep(t, "[::]:0", cfg, nil)
			h.want(t, k, nil, "192.0.2.1:7000a", "[2001:db8::1]:7000a")

			h.change(func() { h.plug("b"); delete(h.addrs, "192.0.2.1") })
			h.want(t, k, nil, "192.0.2.3:7000b", "[2001:db8::1]:7000a")

			h.change(func() { delete(h.ports, "a"); delete(h.ports, "b") })
			h.want(t, k, map[string]error{"iwarp": ErrIWARP, "excluded": verbs.ErrExcluded}[other])
		})
	}
}

func TestWildcardMakesWayForALateIWARPDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHost(t, map[string]string{"192.0.2.1": "a"}, "a")
		k := h.keep(t, "[::]:80", Config{NoIWARP: true}, nil)
		h.want(t, k, nil, "[::]:80")
		h.change(func() { h.plug("iwarp") })
		h.want(t, k, nil, "192.0.2.1:80a")
		h.wantNews(t)
	})
}

// A stuckHost's listeners do not close until freed is.
type stuckHost struct {
	*host
	freed chan struct{}
}

type stuckListener struct {
	verbs.Listener
	freed chan struct{}
}

func (h stuckHost) Bind(addr netip.AddrPort, v6only bool) (verbs.Listener, error) {
	l, err := h.host.Bind(addr, v6only)
	return stuckListener{l, h.freed}, err
}

func (l stuckListener) Close() error {
	<-l.freed
	return l.Listener.Close()
}

func TestKeeperCloseDoesNotWaitForAHungDriver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := stuckHost{newHost(t, nil, "card"), make(chan struct{})}
		k, err := Keep(t.Context(), netip.MustParseAddrPort("0.0.0.0:7"), AnyFamily, Config{Provider: h}, nil)
		if err != nil {
			t.Fatal(err)
		}
		k.Close()
		h.change(func() { close(h.freed) })
		h.want(t, k, nil)
	})
}

func TestOnlyFastWorkingPortsShareTheLoad(t *testing.T) {
	h := newHost(t, map[string]string{"10.0.0.1": "fast", "10.0.0.2": "half", "10.0.0.3": "slow", "10.0.0.4": "down", "10.0.0.5": "none"}, "fast", "half", "slow", "down")
	h.ports["down"] = verbs.PortInfo{Device: "down", State: verbs.PortDown, MTU: 1024}
	defer func(old func(verbs.PortInfo) int64) { portRate = old }(portRate)
	portRate = func(p verbs.PortInfo) int64 {
		return map[string]int64{"fast": 200, "half": 100, "slow": 25, "down": 800}[p.Device]
	}
	all, _ := hostAddrs()
	if got := fmt.Sprint(Fastest(Config{Open: func() (verbs.Provider, error) { return h, nil }}, append(all, all...))); got != "[10.0.0.1 10.0.0.2]" {
		t.Errorf("the fastest are %s", got)
	}
}
