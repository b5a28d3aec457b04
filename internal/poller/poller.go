package poller

import (
	"os"
	"runtime"
	"sync"
	"time"

	"go.uber.org/atomic"
)

var (
	epoch = time.Now()
	// phase lines Now up with the wall clock, so that both ends of a connection spin in
	// the same part of a dutyPeriod.
	phase = time.Duration(epoch.UnixNano()) % dutyPeriod
)

// Now returns monotonic time.
func Now() time.Duration { return time.Since(epoch) + phase }

// refreshEvery is how long a change of the quota or of GOMAXPROCS can go unnoticed.
const refreshEvery = time.Second

// A Poller is safe for concurrent use.
type Poller struct {
	// active is about when a wait last spun or ended. It comes first for alignment.
	active atomic.Duration

	host atomic.Pointer[Host]
	// spinners counts the goroutines that poll, the shared one included.
	spinners atomic.Int32
	shared   shared
	yielder  yielder

	// mu guards the fields below.
	mu     sync.Mutex
	events events
	// readHost is nil while a call of it runs.
	readHost  func() Host
	refreshed time.Duration
}

// Default is the poller of the process.
var Default = sync.OnceValue(func() *Poller {
	group := cgroup{files: os.DirFS("/")}
	return New(func() Host {
		quota, throttled := group.read(Now())
		return Host{CPUs: runtime.NumCPU(), Procs: runtime.GOMAXPROCS(0), Quota: quota, Throttled: throttled}
	})
})

// New returns a poller that learns of the host from readHost, one call at a time.
func New(readHost func() Host) *Poller {
	p := &Poller{readHost: readHost, refreshed: Now()}
	p.shared.run = p.pollShared
	host := readHost()
	p.host.Store(&host)
	return p
}

// Host returns what the poller last learnt of the host.
func (p *Poller) Host() *Host { return p.host.Load() }

// refresh looks at the host again, in the background, if that is due. Only waiters call it,
// so an idle process needs no timer. The caller holds mu.
func (p *Poller) refresh(now time.Duration) {
	read := p.readHost
	if read == nil || now-p.refreshed < refreshEvery {
		return
	}
	p.readHost, p.refreshed = nil, now
	go func() {
		host := read()
		p.host.Store(&host)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.readHost = read
	}()
}

// noteEvent tells the policy that an event has woken w.
func (p *Poller) noteEvent(w *Waiter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := Now()
	p.active.Store(now)
	p.events.note(now, w.id, &w.history)
	p.refresh(now)
}

// noteActive reports whether the process had been quiet. It seldom writes, because every
// processor reads the same word.
func (p *Poller) noteActive(now time.Duration) (wasQuiet bool) {
	gap := now - p.active.Load()
	if gap > quietGap/2 && p.mu.TryLock() {
		p.active.Store(now)
		p.refresh(now)
		p.mu.Unlock()
	}
	return gap > quietGap
}

// plan chooses how a waiter waits.
func (p *Poller) plan(h *History, load Load) Plan {
	host, m := p.host.Load(), Moment{Spinners: int(p.spinners.Load())}
	if host.needsTime() {
		m.Now = Now()
		m.Runnable = host.CPUs == 1 && p.yielder.runnable(m.Now)
	}
	h.untimed++
	return h.Choose(host, load, m)
}
