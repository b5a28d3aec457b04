// Package rc is the fast path on RDMA: one link behind a lock, with what must happen to it
// while nobody calls, and the transfers that reach the peer's memory.
package rc

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	tickPeriod = 250 * time.Millisecond
	// A path is silent when work has been out for silentTicks with no completion. RoCE reports
	// that sooner by itself, and iWARP only when its own TCP gives up.
	silentTicks = 12
	trimTicks   = 2
)

var tickClock = coarse.New(tickPeriod)

// A Path is one end of a queue pair. It implements path.Path.
//
//	working --(lose)--> lost --(teardown, on a goroutine of its own)--> stopped --> destroyed
//
// From "lost" on, only that goroutine touches the provider.
type Path struct {
	// These never change.
	traits   path.Traits
	memory   remote.Memory
	mode     poller.Mode
	epoch    uint32
	exitable int
	setup    *setup.Path
	bell     poller.Bell

	// mu guards the fields below. Nothing that can block in a driver runs under it.
	mu      sync.Mutex
	link    *link.Link
	changed func()
	cause   error
	// unsent is what Leave returns once the path is lost, and unconfirmed says that some had not arrived.
	unsent      []byte
	unconfirmed bool
	// users counts the reader and the writer, until they stop.
	users int

	tick    coarse.Timer
	ticking bool
	// ticks counts all, and silent those in a row that found completed unchanged.
	ticks, silent int
	completed     uint64
	trimming      bool

	// transfers counts those that the device may have. idleWindows are allocated and not bound.
	transfers   int
	exposures   map[*Exposure]struct{}
	idleWindows []*verbs.Window

	// windowCalls counts the driver calls that run without the lock and need the QP.
	// None starts once the path is lost.
	windowCalls sync.WaitGroup
	// destroyed is closed when the teardown has ended, after stillInUse has been set.
	destroyed  chan struct{}
	stillInUse bool
}

// New takes a link whose probe has arrived. epoch tells it from the connection's other paths.
func New(from *setup.Path, epoch uint32, mode poller.Mode) *Path {
	device := from.Link.Endpoint().Device()
	p := &Path{
		traits: path.Traits{Patience: cardPatience},
		memory: remote.Memory{Device: device, Pool: from.Link.Pool()},
		mode:   mode, epoch: epoch, exitable: cardExitable, setup: from,
		link: from.Link, users: 2, changed: func() {}, destroyed: make(chan struct{}),
	}
	if device.Limits().KernelDriven {
		p.traits.Software, p.traits.Patience, p.exitable = true, softwarePatience, softwareExitable
	}
	p.tick.Func = p.onTick
	return p
}

// Start implements path.Path.
func (p *Path) Start(changed func()) {
	p.mu.Lock()
	defer p.unlock()
	p.changed = changed
	channel := p.link.QP().Channel()
	if err := errors.Join(p.setup.Forward((*handler)(p)), channel.Claim()); err != nil {
		p.link.Lose(err)
		return
	}
	p.bell.Attach(channel)
	p.link.Open()
	p.link.Flush()
}

// A handler is the Path as its provider sees it.
type handler Path

// Completions is not called for a channel that is claimed, but for an event that was on its way.
// Nobody may be waiting for it, so it starts the tick too.
func (h *handler) Completions() {
	h.bell.Ring()
	go func() {
		h.mu.Lock()
		(*Path)(h).unlock()
	}()
}

func (h *handler) Event(ev verbs.Event) {
	switch ev.Kind {
	case verbs.Established:
	case verbs.Disconnected:
		go (*Path)(h).Fail(path.ErrPeerLeft)
	default:
		go (*Path)(h).Fail(ev.Err)
	}
}

// Traits implements path.Path.
func (p *Path) Traits() path.Traits { return p.traits }

// Bell implements path.Path.
func (p *Path) Bell() *poller.Bell { return &p.bell }

// Counters implements path.Path.
func (p *Path) Counters() path.Counters {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.link.Counters
	return path.Counters{FramesSent: c.FramesSent, FramesReceived: c.FramesReceived, RegisteredBytes: p.link.RegisteredBytes()}
}

// unlock follows any use of the link, which may have lost it, or left work that needs watching.
func (p *Path) unlock() {
	p.check()
	p.mu.Unlock()
}

// check is apart so that the calls of every message can have it inline.
func (p *Path) check() {
	if !p.ticking || p.link.Err() != nil {
		p.attend()
	}
}

func (p *Path) attend() {
	switch {
	case p.cause != nil:
	case p.link.Err() != nil:
		p.lose()
	case !p.ticking:
		p.ticking = true
		p.tick.Start(tickClock)
	}
}

// poll reports whether there may be more.
func (p *Path) poll() bool {
	if p.cause != nil || !p.link.Poll() {
		return false
	}
	p.link.Flush()
	return true
}

// until polls while done is false and the device has news, and returns done. It takes a bounded
// number of polls, and then errs towards true.
func (p *Path) until(done func() bool) bool {
	for range 4 * link.MaxDepth {
		if done() {
			return true
		}
		if !p.poll() {
			return false
		}
	}
	return true
}

func (p *Path) drain() { p.until(func() bool { return false }) }

// Arm implements path.Path.
func (p *Path) Arm(path.Want) {
	p.mu.Lock()
	defer p.unlock()
	if p.cause == nil {
		p.link.Arm()
	}
}

// onTick does what the program's next call would have done, had it come. It is the one watchdog
// of a path: keep-alive sees only TCP.
func (p *Path) onTick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cause != nil {
		return
	}
	p.drain()
	p.ticks++
	if p.ticks%trimTicks == 0 || !p.trimming {
		p.trimming = p.link.Trim()
	}
	p.link.Confirm()
	p.link.Flush()
	frames, _ := p.link.Unconfirmed()
	busy := frames+p.transfers > 0 || p.link.Checking()
	p.silent++
	if !busy || p.completed != p.link.Counters.Completed {
		p.silent, p.completed = 0, p.link.Counters.Completed
	}
	if p.silent >= silentTicks {
		p.link.Lose(fmt.Errorf("%w: nothing was acknowledged for %v", path.ErrSilent, silentTicks*tickPeriod))
	}
	p.ticking = busy || p.trimming
	if p.link.Err() != nil {
		p.lose()
	} else if p.ticking {
		p.tick.Start(tickClock)
	}
}

// Check gives the watchdog something to watch. It is for a stream that is busy on TCP: the peer may
// have lost the path while its word of that could not arrive.
func (p *Path) Check() {
	p.mu.Lock()
	defer p.unlock()
	p.link.Check()
	p.link.Flush()
}

// Fail implements path.Path.
func (p *Path) Fail(cause error) {
	p.mu.Lock()
	defer p.unlock()
	// A peer also disconnects when it has refused our work, and the completion that says so may be waiting.
	p.drain()
	p.link.Lose(cause)
}

// Err implements path.Path.
func (p *Path) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.cause
}

func (p *Path) lose() {
	frames, _ := p.link.Unconfirmed()
	p.cause, p.unsent, p.unconfirmed = p.link.Err(), p.link.PassOn(nil), frames > 0
	p.tick.Stop()
	p.bell.Attach(nil)
	go p.teardown(p.changed)
}

// StopReading implements path.Path.
func (p *Path) StopReading() { p.release() }

// StopWriting implements path.Path.
func (p *Path) StopWriting() { p.release() }

func (p *Path) release() {
	p.mu.Lock()
	defer p.unlock()
	p.users--
	if p.users == 0 {
		p.link.Lose(net.ErrClosed)
	}
}

// teardown runs without the lock.
func (p *Path) teardown(changed func()) {
	defer close(p.destroyed)
	changed()
	remains := p.link.Stop(&p.mu)
	p.bell.Ring()
	changed()

	p.windowCalls.Wait()
	p.mu.Lock()
	exposures, idle := p.exposures, p.idleWindows
	p.exposures, p.idleWindows = nil, nil
	p.mu.Unlock()
	for _, w := range idle {
		_ = p.link.QP().CloseWindow(w)
	}
	for e := range exposures {
		_ = e.closeWindow() // a window that stays cannot be used once its QP is gone
	}
	p.stillInUse = remains.Destroy() != nil
	for e := range exposures {
		if p.stillInUse {
			e.source.Quarantine()
		}
		e.source.Release()
	}
}

// teardownWait bounds how long a call waits for a device to free a QP.
const teardownWait = 5 * time.Second

// AwaitTeardown waits until a lost path's device is done with all memory. It returns
// remote.ErrStillInUse if that is not so in time, or never will be.
func (p *Path) AwaitTeardown() error {
	select {
	case <-p.destroyed:
		if !p.stillInUse {
			return nil
		}
	case <-time.After(teardownWait):
	}
	return remote.ErrStillInUse
}
