//go:build linux && amd64

// Count says how many of the library's instructions it takes to send and to receive a message on RDMA.
//
//	go run ./bench/count [-size 64]
//
// A child process sends messages through conn, over the software queue pair. One thread writes each
// and then reads it, and the two ends take turns, as in a round trip. Count steps that thread through
// them with ptrace, and counts all that runs within Write and Read, the Go runtime included, but not
// what the software queue pair does in a card's place. So the count has no wait in it, and no call
// into rdma-core.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"maps"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/softqp"
)

const (
	roleVariable = "SLUICE_COUNT_CHILD"
	// messages spans the period of signalled sends at both ends.
	messages = 16
)

func main() {
	size := flag.Int("size", 64, "the size of a message, in bytes")
	flag.Parse()
	log.SetFlags(0)
	if os.Getenv(roleVariable) != "" {
		log.Fatal(converse(*size))
	}
	counts, err := measure(os.Args[1:]...)
	if err != nil {
		log.Fatal(err)
	}
	for _, name := range slices.SortedFunc(maps.Keys(counts), func(x, y string) int { return counts[y] - counts[x] }) {
		fmt.Printf("%6.1f  %s\n", float64(counts[name])/messages, strings.TrimPrefix(name, "github.com/sluice-rdma/sluice/"))
	}
	fmt.Printf("%6.1f  instructions to send and receive %d bytes\n", float64(counts.total())/messages, *size)
}

// converse stops the process once the connection is warm. Only the traced thread then goes on, with
// no scheduler to preempt it.
func converse(size int) error {
	var cfg conn.Config
	backend.Inject(&cfg, backend.Set{RDMA: softqp.New(), Loopback: true})
	l, err := (&conn.ListenConfig{Config: cfg}).Listen(context.Background(), "rdma", "127.0.0.1:0")
	if err != nil {
		return err
	}
	a, err := (&conn.Dialer{Config: cfg}).Dial("rdma", l.Addr().String())
	if err != nil {
		return err
	}
	b, err := l.Accept()
	for i, buf := 0, make([]byte, size); err == nil; i++ {
		a, b, err = b, a, message(a, b, buf)
		if i == 1000 && err == nil {
			runtime.Gosched() // for a whole time slice
			err = syscall.Tgkill(os.Getpid(), os.Getpid(), syscall.SIGSTOP)
		}
	}
	return err
}

// The thread that converses is the main one.
func init() { runtime.LockOSThread() }

//go:noinline
func message(from, to net.Conn, buf []byte) error {
	_, err := from.Write(buf)
	for err == nil && len(buf) > 0 {
		var n int
		n, err = to.Read(buf)
		buf = buf[n:]
	}
	return err
}

// A tally counts instructions by function.
type tally map[string]int

func (t tally) total() (n int) {
	for _, count := range t {
		n += count
	}
	return n
}

func measure(args ...string) (tally, error) {
	runtime.LockOSThread() // a tracer is a thread
	defer runtime.UnlockOSThread()
	child := exec.Command(os.Args[0], args...)
	child.Env = append(os.Environ(), roleVariable+"=1", "GODEBUG=asyncpreemptoff=1", "GOGC=off")
	child.Stderr, child.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := child.Start(); err != nil {
		return nil, err
	}
	defer child.Process.Kill() //nolint:errcheck // it may have ended
	t, counts := thread{id: child.Process.Pid}, tally{}
	_, err := syscall.Wait4(t.id, nil, syscall.WUNTRACED, nil)
	err = cmp.Or(err, t.await(syscall.PtraceAttach(t.id)))
	if err != nil {
		return nil, fmt.Errorf("tracing a child: %w", err)
	}
	for i := 0; i < messages && err == nil; i++ {
		err = t.countMessage(counts)
	}
	return counts, err
}
