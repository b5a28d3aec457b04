package poller

import (
	"strings"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"
)

const us, ms = time.Microsecond, time.Millisecond

var (
	eight = Host{CPUs: 8, Procs: 8}
	spin  = Plan{Way: Spin, Patience: patience}
	park  = Plan{Way: Park}
)

func quota(cpus float64) Host { return Host{CPUs: 8, Procs: 8, Quota: cpus} }

func TestChoose(t *testing.T) {
	for _, c := range []struct {
		name   string
		host   Host
		load   Load
		moment Moment
		want   Plan
	}{
		{"a free processor", eight, Load{}, Moment{Spinners: 3}, spin},
		{"half of them spin already", eight, Load{}, Moment{Spinners: 4}, Plan{Way: Share}},
		{"bulk data", eight, Load{Bulk: true}, Moment{}, Plan{Way: Spin, Patience: bulkPatience}},
		{"a software device", eight, Load{Software: true}, Moment{}, Plan{Way: Spin, Yields: softwareYields}},
		{"a READ on one", eight, Load{Software: true, Reads: true}, Moment{}, Plan{Way: Spin, Yields: softwareReadYields}},
		{"GOMAXPROCS=1", Host{CPUs: 8, Procs: 1}, Load{}, Moment{}, park},

		{"a quota of 4", quota(4), Load{}, Moment{Spinners: 1}, spin},
		{"half of that is spent", quota(4), Load{}, Moment{Spinners: 2}, Plan{Way: Share}},
		{"a quota of 1, early in the period", quota(1), Load{}, Moment{Now: 109 * ms}, spin},
		{"a quota of 1, late in the period", quota(1), Load{}, Moment{Now: 111 * ms}, park},
		{"a quota of 1.5", quota(1.5), Load{}, Moment{Now: 114 * ms}, spin},
		{"half a CPU", quota(0.5), Load{}, Moment{}, park},
		{"throttled", Host{CPUs: 8, Procs: 8, Quota: 4, Throttled: true}, Load{}, Moment{}, park},

		{"one CPU", Host{CPUs: 1, Procs: 1}, Load{}, Moment{Now: 100 * us}, Plan{Way: Spin, Yields: soloYields}},
		{"one CPU, not parked for long", Host{CPUs: 1, Procs: 1}, Load{}, Moment{Now: 300 * us}, park},
		{"one CPU, another goroutine waits", Host{CPUs: 1, Procs: 1}, Load{}, Moment{Runnable: true}, park},
		{"one CPU, bulk data", Host{CPUs: 1, Procs: 1}, Load{Bulk: true}, Moment{}, park},

		{"never", eight, Load{Mode: Never}, Moment{}, park},
		{"always", quota(0.5), Load{Mode: Always}, Moment{}, Plan{Way: Spin}},
		{"always, with one processor", Host{CPUs: 1, Procs: 1}, Load{Mode: Always}, Moment{}, Plan{Way: Spin}},
		{"always, with many", eight, Load{Mode: Always}, Moment{Spinners: 4}, Plan{Way: Share}},
	} {
		var h History
		if got := h.Choose(&c.host, c.load, c.moment); got != c.want {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
}

func TestWastedSpinsAreTriedHalfAsOften(t *testing.T) {
	var h History
	parksBeforeSpin := func() (n int) {
		for h.Choose(&eight, Load{}, Moment{}).Way == Park {
			n++
		}
		return n
	}
	for _, want := range []int{0, 1, 3, 7, 15, 31, 63, 127, 255, 256, 256} {
		h.Wasted()
		if got := parksBeforeSpin(); got != want {
			t.Fatalf("parked %d times, want %d", got, want)
		}
	}
	for range 9 {
		h.Paid()
	}
	h.Wasted()
	if got := parksBeforeSpin(); got != 0 {
		t.Errorf("after spins that paid, one that did not costs %d", got)
	}
}

func TestEvents(t *testing.T) {
	for _, c := range []struct {
		name        string
		gap         time.Duration
		connections uint32
		spins       bool
	}{
		{"rare", ms, 100, false},
		{"frequent", 100 * us, 100, false},
		{"a burst", 10 * us, 100, true},
		{"a burst on one connection", 10 * us, 1, false},
	} {
		var e events
		h := History{skips: maxSkips}
		for i := range uint32(2 * burstSize) {
			e.note(time.Duration(i)*c.gap, i%c.connections, &h)
		}
		if way := h.Choose(&eight, Load{}, Moment{}).Way; (way == Spin) != c.spins {
			t.Errorf("%s: way %d", c.name, way)
		}
	}
}

func spinner(p *Poller, h *History, load Load) Spinner {
	return Spinner{Plan: p.plan(h, load), poller: p, history: h}
}

// busyPoller has seen a wait a moment before the time ms.
func busyPoller() *Poller {
	p := New(func() Host { return eight })
	p.active.Store(ms)
	return p
}

func TestLoneWaitOfAQuietProcessParks(t *testing.T) {
	for _, c := range []struct {
		gap   time.Duration
		waits int
		want  Step
	}{{quietGap, 1, Poll}, {quietGap + 1, 1, Stop}, {quietGap + 1, 2, Poll}} {
		p, h := busyPoller(), new(History)
		var s Spinner
		for range c.waits {
			s = spinner(p, h, Load{})
		}
		if got := s.at(ms + c.gap); got != c.want {
			t.Errorf("wait %d after %v: step %d, want %d", c.waits, c.gap, got, c.want)
		}
	}
}

func TestSpinnerSteps(t *testing.T) {
	p := busyPoller()
	var h History
	s := spinner(p, &h, Load{})
	for _, c := range []struct {
		at   time.Duration
		want Step
	}{{ms, Poll}, {ms + 2*us, Poll}, {ms + 4*us, Yield}, {ms + patience, Yield}, {ms + patience + 1, Stop}} {
		if got := s.at(c.at); got != c.want {
			t.Errorf("at %v: step %d, want %d", c.at, got, c.want)
		}
	}
	if h.penalty == 0 {
		t.Error("a wasted spin has no penalty")
	}

	p.spinners.Store(5)
	s.since = 0
	if s.at(ms); s.at(ms+4*us) != HandOver {
		t.Error("a spinner beyond the budget goes on")
	}
	p.spinners.Store(0)

	s = spinner(p, &h, Load{Software: true, Reads: true})
	yields := 0
	for s.Next() == Yield {
		yields++
	}
	if yields != softwareReadYields {
		t.Errorf("yielded %d times", yields)
	}
}

func TestBusyConnectionOutlastsAPause(t *testing.T) {
	p := busyPoller()
	spinTime := func(h *History) (idle time.Duration) {
		h.skips = 0
		s := spinner(p, h, Load{})
		for s.at(ms+idle) != Stop {
			idle += us
		}
		return idle
	}
	for waits, want := range map[int]time.Duration{500: patience + 500*us, 1e6: patience + 2*ms} {
		var h History
		for range waits {
			h.Paid()
		}
		if got := spinTime(&h); got != want {
			t.Errorf("after %d waits it spins for %v, want %v", waits, got, want)
		}
		if got := spinTime(&h); got != patience+us {
			t.Errorf("with the savings of %d waits spent, it spins for %v", waits, got)
		}
	}
}

func TestRounds(t *testing.T) {
	half := quota(0.5)
	for _, c := range []struct {
		name      string
		host      *Host
		quiet     time.Duration
		sources   int
		givesUpAt time.Duration // how long a source may have been quiet
	}{
		{"others are busy", &eight, 0, 100, maxQuiet + 2*ms},
		{"all are quiet", &eight, ms, 100, 0},
		{"many take longer to give up", &eight, ms, 1000, maxQuiet + 20*ms},
		{"no budget", &half, 0, 100, 0},
	} {
		if r := newRound(c.host, time.Second, time.Second-c.quiet, c.sources); r.Now-r.Stale != c.givesUpAt {
			t.Errorf("%s: got %v, want %v", c.name, r.Now-r.Stale, c.givesUpAt)
		}
	}
}

func TestChangeOfTheHostIsNoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, reads := eight, 0
		p := New(func() Host { reads++; return host })
		start := p.refreshed
		host.Procs = 1
		for _, c := range []struct {
			after time.Duration
			reads int
			want  Way
		}{{refreshEvery / 2, 1, Spin}, {refreshEvery, 2, Park}, {refreshEvery + ms, 2, Park}} {
			p.mu.Lock()
			p.refresh(start + c.after)
			p.mu.Unlock()
			synctest.Wait()
			if got := p.plan(new(History), Load{}).Way; got != c.want || reads != c.reads {
				t.Errorf("after %v: way %d and %d reads", c.after, got, reads)
			}
		}
	})
}

func files(pairs ...string) fstest.MapFS {
	fs := fstest.MapFS{}
	for i := 0; i < len(pairs); i += 2 {
		fs[strings.Replace(pairs[i], "@", "sys/fs/cgroup", 1)] = &fstest.MapFile{Data: []byte(pairs[i+1] + "\n")}
	}
	return fs
}

func TestQuota(t *testing.T) {
	const self = "proc/self/cgroup"
	for name, c := range map[string]struct {
		files fstest.MapFS
		want  float64
	}{
		"no control groups":     {files(), 0},
		"no limit":              {files(self, "0::/a", "@/a/cpu.max", "max 100000"), 0},
		"a pod":                 {files(self, "0::/", "@/cpu.max", "250000 100000"), 2.5},
		"a tighter parent":      {files(self, "0::/a/b", "@/a/b/cpu.max", "400000 100000", "@/a/cpu.max", "25000 50000"), 0.5},
		"version 1":             {files(self, "3:cpuset:/\n2:cpu,cpuacct:/a", "@/cpu,cpuacct/a/cpu.cfs_quota_us", "300000", "@/cpu,cpuacct/a/cpu.cfs_period_us", "100000"), 3},
		"version 1, no limit":   {files(self, "2:cpu:/", "@/cpu/cpu.cfs_quota_us", "-1", "@/cpu/cpu.cfs_period_us", "100000"), 0},
		"only the root is seen": {files(self, "2:cpu:/docker/x", "@/cpu/cpu.cfs_quota_us", "50000", "@/cpu/cpu.cfs_period_us", "100000"), 0.5},
		"nonsense":              {files(self, "what\n0::/", "@/cpu.max", "5 0"), 0},
	} {
		if got, _ := (&cgroup{files: c.files}).read(0); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestThrottlingIsRememberedForAWhile(t *testing.T) {
	var g cgroup
	for _, c := range []struct {
		at    time.Duration
		count string
		want  bool
	}{{0, "7", false}, {time.Second, "7", false}, {2 * time.Second, "8", true}, {4 * time.Second, "8", true}, {5 * time.Second, "8", false}} {
		g.files = files("proc/self/cgroup", "0::/", "@/cpu.max", "200000 100000", "@/cpu.stat", "nr_periods 99\nnr_throttled "+c.count)
		if _, got := g.read(c.at); got != c.want {
			t.Errorf("at %v: throttled is %t", c.at, got)
		}
	}
}

func TestParseMode(t *testing.T) {
	for s, want := range map[string]Mode{"": Auto, " Auto": Auto, "ALWAYS ": Always, "\tnever\n": Never} {
		if got, err := ParseMode(s); got != want || err != nil {
			t.Errorf("%q: got %d, %v", s, got, err)
		}
	}
	if _, err := ParseMode("yes"); err == nil || !strings.Contains(err.Error(), "auto, always or never") {
		t.Errorf("got %v", err)
	}
}

func TestExplainAgreesWithThePolicy(t *testing.T) {
	for _, host := range []Host{eight, quota(0.5), quota(1), quota(4), {CPUs: 8, Procs: 1}, {CPUs: 8, Procs: 8, Quota: 4, Throttled: true}} {
		for mode := Auto; mode <= Never; mode++ {
			parks := new(History).Choose(&host, Load{Mode: mode}, Moment{}).Way == Park
			if text := host.Explain(mode); strings.HasPrefix(text, "park") != parks {
				t.Errorf("%+v in mode %d: %s", host, mode, text)
			}
		}
	}
}
