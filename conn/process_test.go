//go:build linux

package conn_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func init() {
	roles["echo"] = dialingRole(func(c duplex, _ []int) error {
		_, err := io.Copy(c, c)
		return errors.Join(err, c.Close())
	})
	// It writes, and then makes no call until its standard input ends.
	roles["idler"] = dialingRole(func(c duplex, size []int) error {
		return errors.Join(put(c, noise(0, size[0])), errorOf(io.Copy(io.Discard, os.Stdin)), c.Close())
	})
}

func stackNamed(name string) stack {
	stacks := slices.Concat(allStacks(), joinedStacks(), choosingStacks(lazily))
	return stacks[slices.IndexFunc(stacks, func(s stack) bool { return s.name == name })]
}

// dialingRole takes the name of a stack, an address and numbers.
func dialingRole(play func(c duplex, numbers []int) error) func([]string) error {
	return func(args []string) error {
		numbers := make([]int, len(args)-2)
		for i := range numbers {
			numbers[i], _ = strconv.Atoi(args[2+i])
		}
		s := stackNamed(args[0])
		c, err := s.tryDial(args[1])
		if err != nil {
			return err
		}
		if err := errors.Join(s.join(c), c.SetDeadline(patience())); err != nil {
			return err
		}
		defer runtime.KeepAlive(c) // or the collector would close it
		return play(c.(duplex), numbers)
	}
}

// betweenProcesses leaves out the stacks whose device exists only in this one.
func betweenProcesses(stacks []stack) []stack {
	return without(stacks, func(s stack) bool { return s.backend.RDMA != nil })
}

// A peerProcess is the test binary in one of its roles.
type peerProcess struct {
	*exec.Cmd
	stdin io.WriteCloser
	out   *os.File
}

func roleCommand(t *testing.T, role string, args ...string) *exec.Cmd {
	binary, err := os.Executable()
	noError(t, err)
	cmd := exec.Command(binary, args...)
	// The race detector's pause at exit would give unsent bytes time to leave.
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0"), os.Stderr
	return cmd
}

func start(t *testing.T, cmd *exec.Cmd) peerProcess {
	t.Helper()
	out, theirs, err := os.Pipe()
	noError(t, err)
	defer theirs.Close()
	cmd.Stdout = theirs
	stdin, err := cmd.StdinPipe()
	noError(t, errors.Join(err, cmd.Start()))
	t.Cleanup(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), out.Close() })
	return peerProcess{cmd, stdin, out}
}

// says returns the next line of the process's output.
func says[T any](t *testing.T, p peerProcess) (v T) {
	t.Helper()
	noError(t, errors.Join(p.out.SetDeadline(patience()), errorOf(fmt.Fscanln(p.out, &v))))
	return v
}

// startPeer returns a process that has dialled this one, and this end of the
// connection. The process has the settings of the row that s is named after.
func (s stack) startPeer(t *testing.T, role string, numbers ...int) (peerProcess, duplex) {
	t.Helper()
	l := s.listen(t)
	args := []string{s.name, l.Addr().String()}
	for _, n := range numbers {
		args = append(args, strconv.Itoa(n))
	}
	peer, c := start(t, roleCommand(t, role, args...)), s.joining(lazily).accept(t, l)
	if s.joins == asked && s.transport != conn.TCP {
		testenv.Eventually(t, func() error {
			if status := conn.StatusOf(c); !status.Info.Tied {
				return fmt.Errorf("the process has not joined: %+v", status)
			}
			return nil
		})
	}
	return peer, c
}

// freeze returns once every thread of the process has stopped.
func (p peerProcess) freeze(t *testing.T) {
	t.Helper()
	noError(t, p.Process.Signal(syscall.SIGSTOP))
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, p.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil)
	}
	noError(t, err)
}

func TestStreamBetweenProcesses(t *testing.T) {
	onStacks(t, betweenProcesses(allStacks()), func(t *testing.T, s stack) {
		peer, c := s.startPeer(t, "echo")
		data := noise(1, s.bulk())
		waitAll(t, spawn(func() error { return putLast(c, data) }), spawn(func() error { return getLast(c, data) }))
		noError(t, peer.Wait())
	})
}

// Waiting works differently on one processor, which a process learns as it starts.
func TestOnOneProcessor(t *testing.T) {
	if testenv.Modelled() {
		t.Skip("a model of a card changes nothing about it")
	}
	t.Parallel()
	binary, err := os.Executable()
	noError(t, err)
	cmd := exec.Command(binary, "-test.v", "-test.timeout=5m",
		"-test.run=^Test(SmallEchoes|StreamBetweenProcesses|AbortedReadsLoseNothing|CloseWakesEveryBlockedCall)$")
	// The child has a timeout of its own, and runs many tests within it.
	noError(t, <-spawn(func() error {
		runtime.LockOSThread() // for good, so that the confined thread ends
		var allowed, one unix.CPUSet
		if err := unix.SchedGetaffinity(0, &allowed); err != nil {
			return err
		}
		for cpu := 0; one.Count() == 0; cpu++ {
			if allowed.IsSet(cpu) {
				one.Set(cpu)
			}
		}
		if err := unix.SchedSetaffinity(0, &one); err != nil {
			return err
		}
		out, err := cmd.CombinedOutput()
		if err != nil || !bytes.Contains(out, []byte("--- PASS: TestSmallEchoes")) {
			return errors.Join(err, errors.New(string(out)))
		}
		return nil
	}))
}

func TestSmallEchoes(t *testing.T) {
	onStacks(t, betweenProcesses(allStacks()), func(t *testing.T, s stack) {
		peer, c := s.startPeer(t, "echo")
		for i := range 200 {
			data := noise(i, 1+i)
			noError(t, put(c, data))
			noError(t, get(c, data))
		}
		noError(t, errors.Join(c.Close(), peer.Wait()))
	})
}

func TestKilledPeerEndsBlockedCalls(t *testing.T) {
	onStacks(t, betweenProcesses(allStacks()), func(t *testing.T, s stack) {
		peer, c := s.startPeer(t, "idler", 1)
		noError(t, get(c, noise(0, 1)))
		noError(t, errorOf(fill(c, 64<<10)))
		reader, writer := spawn(func() error { return readError(c) }), spawn(func() error { return writeForever(c) }).blocked(t)
		noError(t, peer.Process.Kill())
		wantFatal(t, writer.wait(t), "write", syscall.ECONNRESET, syscall.EPIPE)
		// Package net gives the reset to only one of them.
		if err := reader.wait(t); !s.oracle || err != io.EOF {
			wantFatal(t, err, "read", syscall.ECONNRESET)
		}
	})
}

// fill writes pieces of noise(0, ...) until the connection takes no more, and returns how much it took.
func fill(c duplex, piece int) (total int, err error) {
	err = c.SetWriteBuffer(smallBuffer)
	for data := noise(0, 4<<20); err == nil; {
		var n int
		if err = c.SetWriteDeadline(time.Now().Add(10 * moment)); err == nil {
			n, err = c.Write(data[total:][:piece])
		}
		total += n
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = c.SetWriteDeadline(patience())
	}
	return total, err
}

func TestPeerKilledInMidStreamLeavesAPrefix(t *testing.T) {
	onStacks(t, betweenProcesses(allStacks()), func(t *testing.T, s stack) {
		data := noise(0, s.bulk())
		peer, c := s.startPeer(t, "idler", len(data))
		noError(t, get(c, data[:1000]))
		noError(t, peer.Process.Kill())
		rest, err := io.ReadAll(c)
		if err != nil {
			wantFatal(t, err, "read", syscall.ECONNRESET)
		}
		noError(t, sameBytes(rest, data[1000:][:len(rest)]))
	})
}
