package faulty

import (
	"maps"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// slowVerbs counts the calls that have a cost in the profile.
type slowVerbs struct {
	// mu guards counts.
	mu     sync.Mutex
	counts map[string]int
}

// SlowVerbs returns how often each verb of Profile.Costs has been called.
func (p *Provider) SlowVerbs() map[string]int {
	p.slow.mu.Lock()
	defer p.slow.mu.Unlock()
	return maps.Clone(p.slow.counts)
}

func (p *Provider) pay(name string) {
	cost, slow := p.profile.Costs[name]
	if !slow {
		return
	}
	p.slow.mu.Lock()
	if p.slow.counts == nil {
		p.slow.counts = map[string]int{}
	}
	p.slow.counts[name]++
	p.slow.mu.Unlock()
	time.Sleep(cost)
}

func (d device) Deregister(r *verbs.Region) error {
	d.provider.pay("Deregister")
	return d.Device.Deregister(r)
}
