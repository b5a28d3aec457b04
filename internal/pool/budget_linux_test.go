package pool_test

import (
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/pool"
)

func TestDefaultBudgetFitsTheLockLimit(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	var old unix.Rlimit
	must(unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	must(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: old.Max}))
	defer func() { must(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()

	// Root is exempt, so this one thread gives up the capability for a while.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	must(unix.Capget(header, &caps[0]))
	fewer := caps
	fewer[0].Effective &^= 1 << unix.CAP_IPC_LOCK
	must(unix.Capset(header, &fewer[0]))
	defer func() { must(unix.Capset(header, &caps[0])) }()

	p := pool.New(0)
	if s := p.Stats(); s.PinnedLimit != 56<<10 || s.UnpinnedLimit < 512<<20 {
		t.Errorf("under a limit of 64 KiB: %+v", s)
	}
	if _, err := p.Reserve(new(card), 64<<10); err == nil || !strings.Contains(err.Error(), "RLIMIT_MEMLOCK is 64 KiB; raise it") {
		t.Errorf("a buffer beyond the limit gave %v", err)
	}
}
