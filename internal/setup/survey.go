package setup

import (
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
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
		trial, err := cfg.Provider.Bind(netip.AddrPortFrom(ip, 0), false)
		if err != nil {
			continue
		}
		if port, tied, err := trial.Port(); tied && cfg.checkPort(port, err) == nil {
			found = append(found, ip)
		}
		_ = trial.Close()
	}
	return found
}
