package setup

import (
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
)

// surveyWait is how long Addrs waits for devices to answer.
const surveyWait = time.Second

// A survey is one search for the host's addresses that have a usable RDMA port.
type survey struct {
	deadline time.Time
	// found is set before done is closed.
	found []netip.Addr
	done  chan struct{}
}

// Addrs returns where a dialer on another host could reach the Keeper now, IPv4 first. Only
// a wildcard has to ask the devices, and it does so once after each change.
func (k *Keeper) Addrs() (addrs []netip.AddrPort) {
	held, port := k.bindings(), k.Addr().Port()
	var ips []netip.Addr
	for _, b := range held {
		if b.ip.IsUnspecified() {
			ips = append(ips, k.surveyed(b)...)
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

func (k *Keeper) surveyed(wildcard *binding) []netip.Addr {
	k.mu.Lock()
	s := k.survey
	if s == nil {
		s = &survey{deadline: time.Now().Add(surveyWait), done: make(chan struct{})}
		k.survey = s
		go s.run(&wildcard.cfg, k.family)
	}
	k.mu.Unlock()
	select {
	case <-s.done:
	case <-time.After(time.Until(s.deadline)):
	}
	select {
	case <-s.done:
		return s.found
	default:
		return nil
	}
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

func (s *survey) run(cfg *Config, family Family) {
	defer close(s.done)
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
			s.found = append(s.found, ip)
		}
		_ = trial.Close()
	}
}
