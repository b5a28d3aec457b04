package setup

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/limits"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// surveyWait is how long Addrs waits for devices to answer.
const surveyWait = 3 * time.Second

// A survey is one search for the host's addresses that have a usable RDMA port.
type survey struct {
	deadline time.Time
	done     chan struct{}
}

// Addrs returns where a dialer on another host could reach the Keeper now, IPv4 first. Only
// a wildcard has to ask the devices, and it does so once after each change.
// Without wait it gives the last answer while they are asked.
func (k *Keeper) Addrs(wait bool) (addrs []netip.AddrPort) {
	held, port := k.bindings(), k.Addr().Port()
	var ips []netip.Addr
	for _, b := range held {
		if b.ip.IsUnspecified() {
			ips = append(ips, k.surveyed(b, wait)...)
		} else if !hostaddr.Scoped(b.ip) {
			ips = append(ips, b.ip)
		}
	}
	slices.SortFunc(ips, netip.Addr.Compare)
	for _, ip := range ips {
		addrs = append(addrs, netip.AddrPortFrom(ip, port))
	}
	return addrs
}

func (k *Keeper) surveyed(wildcard *binding, wait bool) []netip.Addr {
	k.mu.Lock()
	s := k.survey
	if s == nil {
		s = &survey{deadline: time.Now().Add(surveyWait), done: make(chan struct{})}
		k.survey = s
		go func() {
			defer close(s.done)
			found := usable(&wildcard.cfg, k.family)
			k.mu.Lock()
			defer k.mu.Unlock()
			k.found = found
		}()
	}
	k.mu.Unlock()
	if wait {
		select {
		case <-s.done:
		case <-time.After(time.Until(s.deadline)):
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.found
}

// forgetSurvey keeps one that is under way, so that a hung driver holds only one goroutine.
func (k *Keeper) forgetSurvey() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.survey == nil {
		return
	}
	select {
	case <-k.survey.done:
		k.survey = nil
	default:
	}
}

func usable(cfg *Config, family Family) (found []netip.Addr) {
	ips, _ := hostAddrs() // with none, dialers go on over TCP
	for _, ip := range ips {
		if ip.IsLoopback() || hostaddr.Scoped(ip) || !family.takes(ip) {
			continue
		}
		if _, ok := cfg.portOf(ip); ok {
			found = append(found, ip)
		}
	}
	return found
}

// portOf returns the port of one of the host's addresses, if that can carry traffic.
func (cfg *Config) portOf(ip netip.Addr) (verbs.PortInfo, bool) {
	trial, err := cfg.Provider.Bind(netip.AddrPortFrom(ip, 0), false)
	if err != nil {
		return verbs.PortInfo{}, false
	}
	defer trial.Close()
	port, tied, err := trial.Port()
	return port, tied && cfg.checkPort(port, err) == nil
}

// Fastest returns those of the host's addresses whose ports can carry traffic, at half the rate of
// the best or more. A host's management port often speaks RoCE too, and should get no share of the load.
func Fastest(cfg Config, ips []netip.Addr) []netip.Addr {
	var err error
	cfg.Provider, err = cfg.Open()
	if err != nil {
		return nil
	}
	rates, best := map[netip.Addr]int64{}, int64(0)
	ips = slices.Compact(slices.SortedFunc(slices.Values(ips), netip.Addr.Compare))
	for _, ip := range ips {
		if port, ok := cfg.portOf(ip); ok {
			rates[ip] = portRate(port)
			best = max(best, rates[ip])
		}
	}
	return slices.DeleteFunc(ips, func(ip netip.Addr) bool { return rates[ip] == 0 || 2*rates[ip] < best })
}

// portRate returns whole Gb/s. Tests replace it.
var portRate = func(port verbs.PortInfo) int64 {
	return max(1, limits.Number(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/rate", port.Device, port.Number), 1))
}
