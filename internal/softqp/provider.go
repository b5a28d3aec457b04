// Package softqp is a verbs provider that joins endpoints of one process, and
// behaves as a RoCE card does. Only tests import it.
//
// Post does the card's work at both ends before it returns, so neither a SEND nor a
// READ needs help from the peer's library. What a card would retry fails at once.
// Where cards differ, or internal/ibv gives less than a card could, it does what is
// hardest on the caller.
package softqp

import (
	"sync"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// DeviceName is the name of a provider's one device.
const DeviceName = "soft0"

var (
	limits = verbs.Limits{
		MaxQueueDepth: 1024,
		MaxCQDepth:    4096,
		MaxReadDepth:  16,
		InlineSize:    256,
		Windows:       verbs.ExactWindows,
		Invalidates:   true,
		Pins:          true,
	}
	devicePort = verbs.PortInfo{Device: DeviceName, Number: 1, State: verbs.PortActive, MTU: 4096}
)

// A Provider is a fabric of its own, with one device that has every IP address. It
// holds a goroutine only while it has handlers to call, so it needs no closing.
type Provider struct {
	// mu guards the fields below, and those of every listener, endpoint, QP, region and
	// window of the fabric. It is held while bytes are copied, so memory that has been
	// deregistered or flushed is not touched again. No handler is called under it.
	mu sync.Mutex

	bindings map[uint16][]*binding
	lastPort uint16

	// regions and windows are found by the index of their key.
	regions   map[uint32]*region
	windows   map[uint32]*window
	lastIndex uint32

	notices    fifo.Queue[notice]
	delivering bool
	// deliverFunc is p.deliver, kept so that starting it does not allocate.
	deliverFunc func()
}

// New returns a provider that shares no address and no key with any other.
func New() *Provider {
	p := &Provider{
		bindings: map[uint16][]*binding{},
		regions:  map[uint32]*region{},
		windows:  map[uint32]*window{},
	}
	p.deliverFunc = p.deliver
	return p
}

// Devices implements verbs.Provider.
func (*Provider) Devices() ([]string, error) { return []string{DeviceName}, nil }

// Query implements verbs.Provider.
func (*Provider) Query(name string) (verbs.DeviceInfo, error) {
	if name != DeviceName {
		return verbs.DeviceInfo{}, syscall.ENODEV
	}
	return verbs.DeviceInfo{Limits: limits, Ports: []verbs.PortInfo{devicePort}}, nil
}

// A notice is a call that a handler is owed. With a listener it is the request of
// endpoint. Otherwise it is an event, or without one the firing of the endpoint's CQ.
type notice struct {
	endpoint *endpoint
	event    verbs.Event
	listener *listener
	params   verbs.ConnParams
}

// notify leaves the call to another goroutine, because whoever caused it may hold a
// lock that the handler takes. The caller holds mu.
func (p *Provider) notify(n notice) {
	p.notices.Push(n)
	if !p.delivering {
		p.delivering = true
		go p.deliverFunc()
	}
}

// deliver calls all of the fabric's handlers, in order and one at a time.
func (p *Provider) deliver() {
	for {
		p.mu.Lock()
		if p.notices.Len() == 0 {
			p.delivering = false
			p.mu.Unlock()
			return
		}
		n := p.notices.Pop()
		handler := n.endpoint.handler
		var listening verbs.ListenHandler
		if n.listener != nil {
			listening = n.listener.handler
			if listening == nil {
				n.endpoint.refuse(nil, errNoListener)
			}
		}
		p.mu.Unlock()

		switch {
		case listening != nil:
			listening.Request(n.endpoint, n.params)
		case handler == nil:
		case n.event.Kind == 0:
			handler.Completions()
		default:
			handler.Event(n.event)
		}
	}
}
