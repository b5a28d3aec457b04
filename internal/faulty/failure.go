package faulty

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Steps names the calls of setting up a connection that FailStep can make fail. It also
// takes "NewWindow", "CloseWindow" and "Destroy".
var Steps = []string{"Resolve", "Register", "CreateCQ", "CreateQP", "Post", "Connect", "Accept", "Arm"}

// FailStep makes every call of that name fail with ENOMEM, until it is called with another.
func (p *Provider) FailStep(name string) { p.failing.Store(&name) }

// HangStep blocks every call of that name until Release.
func (p *Provider) HangStep(name string) { p.hanging.Store(&name) }

// Hung returns how many calls HangStep has blocked.
func (p *Provider) Hung() int { return int(p.hung.Load()) }

// ErrRemoved is the cause that Remove gives.
var ErrRemoved = fmt.Errorf("the RDMA device was removed (%w)", syscall.ENODEV)

func (p *Provider) step(name string) error {
	if p.removed.Load() {
		return ErrRemoved
	}
	return p.fails(name)
}

// fails is step for a call that also works on a removed device.
func (p *Provider) fails(name string) error {
	p.pay(name)
	if hanging := p.hanging.Load(); hanging != nil && *hanging == name {
		p.hung.Inc()
		p.hangIf(true)
	}
	if failing := p.failing.Load(); failing != nil && *failing == name {
		return fmt.Errorf("%s: %w", name, syscall.ENOMEM)
	}
	return nil
}

// Remove takes the device away from under its listeners and connections.
func (p *Provider) Remove() {
	p.removed.Store(true)
	for _, e := range p.Endpoints() {
		e.Inject(verbs.Event{Kind: verbs.Fatal, Err: ErrRemoved})
	}
	p.mu.Lock()
	listeners := p.listeners
	p.listeners = nil
	p.mu.Unlock()
	for _, h := range listeners {
		h.Failed(ErrRemoved)
	}
}

// Break moves the QP to the error state. Its oldest receive completes with status.
func (e *Endpoint) Break(status verbs.Status) {
	e.broken.Store(uint32(status))
	if h := e.handler.Load(); h != nil {
		(*h).Completions()
	}
}

// BreakAndDisconnect is Break, where the news of the peer's disconnect overtakes the completion.
func (e *Endpoint) BreakAndDisconnect(status verbs.Status) {
	e.broken.Store(uint32(status))
	e.Inject(verbs.Event{Kind: verbs.Disconnected, Err: verbs.ErrDisconnected})
}

// pollBroken reports the failure, and leaves the flush to Disconnect.
func (q *qp) pollBroken(out []verbs.Completion, status verbs.Status) (n int, busy bool, err error) {
	switch {
	case q.failed:
		return 0, false, nil
	case q.recvs.Len() == 0:
		return 0, false, errors.New("the device failed the queue pair")
	}
	q.failed = true
	out[0] = q.spoil(verbs.Completion{ID: *q.recvs.At(0), Status: status})
	return 1, true, nil
}

// spoil fills the fields that a failed completion leaves undefined.
func (q *qp) spoil(c verbs.Completion) verbs.Completion {
	if c.Status != verbs.Success && q.endpoint.provider.profile.GarbageInErrors {
		c.Size = 0x7eadbeef
	}
	return c
}
