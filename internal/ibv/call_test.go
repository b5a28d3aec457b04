//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// standIn builds and loads a new copy of testdata/provider.c, and returns a way to find its functions.
func standIn(t testing.TB) func(name string) function {
	if err := compile(nativeCompiler, realHeaders); err != nil {
		t.Skip("needs a C compiler, libibverbs-dev and librdmacm-dev")
	}
	path := filepath.Join(t.TempDir(), "provider.so")
	out, err := exec.Command(nativeCompiler, "-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-idirafter", "/usr/include", "-o", path, "testdata/provider.c").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	if !findAll(libcSymbols, globalSymbol) {
		t.Fatal("the C library lacks a symbol")
	}
	handle := dlopen(path)
	return func(name string) function {
		found, _ := lib("dlsym").call(handle, cString(name))
		if found == 0 {
			t.Fatalf("%s is missing", name)
		}
		return function{name, found}
	}
}

func standInQP(t testing.TB) (*qp, func(string) function) {
	c := standIn(t)
	return newQP(pointer[ibv_qp](c("qp").address), pointer[ibv_cq](c("cq").address), new(device), nil), c
}

var (
	region  = &verbs.Region{LKey: 7}
	oneRecv = []verbs.RecvWR{{Buf: make([]byte, 8), Region: region}}
	oneSend = []verbs.SendWR{{Buf: make([]byte, 8), Region: region}}
)

func TestArgumentsArriveOnAnAlignedStack(t *testing.T) {
	spread := standIn(t)("spread")
	var got [4]int
	if result, _ := spread.call(&got, -1, uint8(2), nil, uintptr(4)); result != 0 || got != [4]int{-1, 2, 0, 4} {
		t.Errorf("got %v, and a stack that is off by %d", got, result)
	}
}

func TestErrnoSurvivesThreadsAndSignals(t *testing.T) {
	c := standIn(t)
	failWith, spread := c("fail_with"), c("spread")
	if pprof.StartCPUProfile(io.Discard) == nil {
		defer pprof.StopCPUProfile()
	}
	var group sync.WaitGroup
	for want := syscall.Errno(10); want < 26; want++ {
		group.Go(func() {
			for i := range 1000 {
				if got := failWith.try(want); got != want {
					t.Errorf("got errno %d, want %d", got, want)
					return
				}
				if _, errno := spread.call(new([4]int), 0, 0, 0, 0); errno != 0 {
					t.Errorf("errno %d was left over", errno)
					return
				}
				if i%500 == 0 {
					runtime.GC()
				}
				runtime.Gosched()
			}
		})
	}
	group.Wait()
}

// A goroutine's stack moves as it grows, which at one of these depths is in the middle of the call.
func TestResultsReachAGrowingStack(t *testing.T) {
	spread := standIn(t)("spread")
	var descend func(int) int
	descend = func(depth int) int {
		if depth > 0 {
			return descend(depth - 1)
		}
		var got [4]int
		spread.call(&got, 1, 0, 0, 0)
		return got[0]
	}
	for depth := range 500 {
		got := make(chan int)
		go func() { got <- descend(depth) }()
		if <-got != 1 {
			t.Fatalf("the result was lost at depth %d", depth)
		}
	}
}

func TestInterruptedCallIsRepeated(t *testing.T) {
	c := standIn(t)
	must(t, c("interrupted_int").do())
	_, err := create[byte](c("interrupted_pointer"))
	must(t, err)
}

// Providers report a failed post in three ways, and no software device in the second.
func TestEveryStyleOfFailureGivesAnErrno(t *testing.T) {
	q, c := standInQP(t)
	for _, result := range []int32{int32(syscall.ENOMEM), -int32(syscall.ENOMEM), -1} {
		*pointer[int32](c("result").address) = result
		for i, err := range []error{q.Post(nil, oneSend), q.Post(oneRecv, nil), q.Post(oneRecv, oneSend), q.Arm()} {
			if !errors.Is(err, syscall.ENOMEM) {
				t.Errorf("call %d returned %d, and gave %v", i, result, err)
			}
		}
	}
	if sends := *pointer[int32](c("send_calls").address); sends != 3 {
		t.Errorf("sends were posted %d times, so also after a receive had failed", sends)
	}
}

func TestListsArePostedInOrderWithReceivesFirst(t *testing.T) {
	q, _ := standInQP(t)
	counts := []int{0, 1, 2, batchSize, batchSize + 1, 2*batchSize + 3}
	for _, nr := range counts {
		for _, ns := range counts {
			// The stand-in completes each request at once, with its length, and its opcode for a vendor's code.
			var want, got []verbs.Completion
			recvs, sends := make([]verbs.RecvWR, nr), make([]verbs.SendWR, ns)
			for i := range recvs {
				recvs[i] = verbs.RecvWR{ID: uint64(i), Buf: make([]byte, i+1), Region: region}
				want = append(want, verbs.Completion{ID: uint64(i), Size: i + 1})
			}
			for i := range sends {
				sends[i] = verbs.SendWR{ID: uint64(100 + i), Op: verbs.Op(i % 4), Signal: i%3 == 0, Buf: make([]byte, i+1), Region: region}
				code := [...]uint32{_IBV_WR_SEND, _IBV_WR_SEND | _IBV_SEND_INLINE<<8, _IBV_WR_RDMA_READ, _IBV_WR_RDMA_WRITE}[i%4]
				if sends[i].Signal {
					code |= _IBV_SEND_SIGNALED << 8
				}
				want = append(want, verbs.Completion{ID: sends[i].ID, Size: i + 1, Vendor: code})
			}
			must(t, q.Post(recvs, sends))
			for out := make([]verbs.Completion, 2*batchSize); ; {
				n, _, err := q.Poll(out)
				if must(t, err); n == 0 {
					break
				}
				got = append(got, out[:n]...)
			}
			if !slices.Equal(got, want) {
				t.Fatalf("%d receives and %d sends gave\n%v, want\n%v", nr, ns, got, want)
			}
		}
	}
}

func TestRequestHasNothingOfAnEarlierOne(t *testing.T) {
	q, _ := standInQP(t)
	bound := &verbs.Region{Handle: new(ibv_mr)}
	window := &verbs.Window{Key: 5, Handle: new(ibv_mw)}
	for _, op := range []verbs.Op{verbs.OpInvalidate, verbs.OpBind, verbs.OpRead, verbs.OpSend} {
		if err := q.Post(nil, []verbs.SendWR{{Op: op, Window: window, Region: bound, RemoteAddr: 1, RemoteKey: 1}}); err != nil {
			t.Errorf("operation %d: %v", op, err)
		}
	}
}

func message(q *qp, out []verbs.Completion) error {
	if err := q.Post(oneRecv, oneSend); err != nil {
		return err
	}
	if n, _, err := q.Poll(out); n != 2 {
		return fmt.Errorf("polled %d: %w", n, err)
	}
	return nil
}

func TestMessageTakesTwoCallsAndNoAllocation(t *testing.T) {
	q, _ := standInQP(t)
	out := make([]verbs.Completion, batchSize)
	before := runtime.NumCgoCall()
	if must(t, message(q, out)); runtime.NumCgoCall()-before != 2 {
		t.Errorf("a post and a poll left Go %d times", runtime.NumCgoCall()-before)
	}
	if n := testing.AllocsPerRun(100, func() { must(t, errors.Join(message(q, out), q.Arm())) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkCostsOfACall(b *testing.B) {
	for q, _ := standInQP(b); b.Loop(); {
		invoke(&q.arm)
	}
}

func BenchmarkCostsOfAPostAndAPoll(b *testing.B) {
	q, _ := standInQP(b)
	for out := make([]verbs.Completion, batchSize); b.Loop(); {
		if err := message(q, out); err != nil {
			b.Fatal(err)
		}
	}
}
