//go:build linux

package conn_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func init() {
	// It writes, closes and exits.
	roles["sender"] = dialingRole(func(c net.Conn, size int) error {
		return errors.Join(put(c, noise(0, size)), c.Close())
	})
	// It exits without Close once it has the parent's word that its bytes have come.
	roles["quitter"] = dialingRole(func(c net.Conn, size int) error {
		return errors.Join(put(c, noise(0, size)), readError(c))
	})
	roles["echo"] = dialingRole(func(c net.Conn, _ int) error {
		_, err := io.Copy(c, c)
		return errors.Join(err, c.Close())
	})
	// It writes, and then makes no call until its standard input ends.
	roles["idler"] = dialingRole(func(c net.Conn, size int) error {
		if err := put(c, noise(0, size)); err != nil {
			return err
		}
		_, err := io.Copy(io.Discard, os.Stdin)
		return errors.Join(err, c.Close())
	})
}

// dialingRole takes the name of a stack, an address and a size.
func dialingRole(play func(c net.Conn, size int) error) func([]string) error {
	return func(args []string) error {
		stacks := allStacks()
		s := stacks[slices.IndexFunc(stacks, func(s stack) bool { return s.name == args[0] })]
		size, err := strconv.Atoi(args[2])
		if err != nil {
			return err
		}
		c, err := s.tryDial(args[1])
		if err != nil {
			return err
		}
		if err := c.SetDeadline(patience()); err != nil {
			return err
		}
		return play(c, size)
	}
}

// A peerProcess is the test binary in one of its roles.
type peerProcess struct {
	*exec.Cmd
	stdin io.Closer
	// out is its standard output, once it has ended.
	out *bytes.Buffer
}

// startPeer returns a process that has dialled this one, and this end of the
// connection. The process has the settings of the row that s is named after.
func (s stack) startPeer(t *testing.T, role string, size int) (peerProcess, duplex) {
	t.Helper()
	l := s.listen(t)
	binary, err := os.Executable()
	noError(t, err)
	cmd := exec.Command(binary, s.name, l.Addr().String(), strconv.Itoa(size))
	// The race detector's pause at exit would give unsent bytes time to leave.
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0")
	out := new(bytes.Buffer)
	cmd.Stdout, cmd.Stderr = out, os.Stderr
	stdin, err := cmd.StdinPipe()
	noError(t, err)
	noError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return peerProcess{cmd, stdin, out}, s.accept(t, l)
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
	onAll(t, func(t *testing.T, s stack) {
		peer, c := s.startPeer(t, "echo", 0)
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
	binary, err := os.Executable()
	noError(t, err)
	cmd := exec.Command(binary, "-test.v", "-test.timeout=5m",
		"-test.run=^Test(SmallEchoes|WaiterYieldsOnOneProcessor|StreamBetweenProcesses|AbortedReadsLoseNothing|CloseWakesEveryBlockedCall)$")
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
		if err != nil || !bytes.Contains(out, []byte("--- PASS: TestSmallEchoes")) || bytes.Contains(out, []byte("TestOnOneProcessor runs it")) {
			return errors.Join(err, errors.New(string(out)))
		}
		return nil
	}))
}

// A waiter yields the only processor to its peer before it parks. It does not while
// other goroutines can run, so the test allows many round trips.
func TestWaiterYieldsOnOneProcessor(t *testing.T) {
	if runtime.NumCPU() != 1 {
		t.Skip("TestOnOneProcessor runs it")
	}
	if testenv.InVM() {
		t.Skip("an emulated round trip is so long that every wait parks")
	}
	onDefaultFabric(t, func(t *testing.T, s stack) {
		_, c := s.startPeer(t, "echo", 0)
		for trips := 0; engine.Of(c.(*conn.Conn)).Counters().Yields == 0; trips++ {
			if trips == 10000 {
				t.Fatalf("no yield in %d round trips", trips)
			}
			noError(t, errors.Join(put(c, []byte("ping")), get(c, []byte("ping"))))
		}
	})
}

func TestSmallEchoes(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		peer, c := s.startPeer(t, "echo", 0)
		for i := range 200 {
			data := noise(i, 1+i)
			noError(t, put(c, data))
			noError(t, get(c, data))
		}
		noError(t, errors.Join(c.Close(), peer.Wait()))
	})
}

func TestWriteCloseExitLosesNothing(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		// This much fits the window, so the process is gone before the first Read.
		size := 256 << 10
		if s.config.WindowSize != 0 {
			size = s.config.WindowSize
		}
		peer, c := s.startPeer(t, "sender", size)
		noError(t, peer.Wait())
		noError(t, getLast(c, noise(0, size)))

		peer, c = s.startPeer(t, "sender", s.bulk())
		noError(t, getLast(c, noise(0, s.bulk())))
		noError(t, peer.Wait())
	})
}

func TestExitWithoutCloseIsAReset(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		peer, c := s.startPeer(t, "quitter", 100)
		data := noise(0, 100)
		noError(t, get(c, data[:1]))
		noError(t, put(c, []byte{0}))
		noError(t, peer.Wait())
		noError(t, get(c, data[1:]))
		wantFatal(t, readError(c), "read", syscall.ECONNRESET)
	})
}

func TestKilledPeerEndsBlockedCalls(t *testing.T) {
	onFabric(t, func(t *testing.T, s stack) {
		s.config.LivenessTimeout = -1 // the death itself must be noticed
		peer, c := s.startPeer(t, "idler", 1)
		noError(t, get(c, noise(0, 1)))
		reader, writer := spawn(func() error { return readError(c) }), spawn(func() error { return writeForever(c) }).blocked(t)
		noError(t, peer.Process.Kill())
		wantFatal(t, reader.wait(t), "read", syscall.ECONNRESET)
		wantFatal(t, writer.wait(t), "write", syscall.ECONNRESET, syscall.EPIPE)
		wantFatal(t, readError(c), "read", syscall.ECONNRESET)
	})
}

func TestPeerKilledInMidStreamIsNeverEOF(t *testing.T) {
	onFabric(t, func(t *testing.T, s stack) {
		// The process never closes, whether or not it has written all this.
		data := noise(0, s.bulk())
		peer, c := s.startPeer(t, "idler", len(data))
		noError(t, get(c, data[:1000]))
		noError(t, peer.Process.Kill())
		rest, err := io.ReadAll(c)
		wantFatal(t, err, "read", syscall.ECONNRESET)
		noError(t, sameBytes(rest, data[1000:][:len(rest)]))
	})
}

// shortLiveness is long enough that a busy machine does not pass for a frozen peer.
func shortLiveness() time.Duration {
	if testenv.InVM() {
		return 3 * time.Second
	}
	return 1500 * time.Millisecond
}

// The cases mostly wait, so they run side by side, however few processors there are.
func TestLiveness(t *testing.T) {
	timeout := shortLiveness()
	cases := map[string]func(*testing.T, stack){
		"a frozen peer is dropped": func(t *testing.T, s stack) {
			wantFatal(t, readError(frozenPeer(t, s)), "read", syscall.ECONNRESET)
		},
		"a frozen peer ends a blocked Write": func(t *testing.T, s stack) {
			wantFatal(t, writeForever(frozenPeer(t, s)), "write", syscall.ECONNRESET, syscall.EPIPE)
		},
		"an idle peer stays": func(t *testing.T, s stack) {
			peer, c := s.startPeer(t, "idler", 0)
			noError(t, c.SetReadDeadline(time.Now().Add(2*timeout)))
			wantTimeout(t, readError(c), "read")
			noError(t, errors.Join(c.SetReadDeadline(patience()), peer.stdin.Close(), getLast(c, nil), peer.Wait()))
		},
		"a peer that does not read stays": func(t *testing.T, s stack) {
			_, c := s.startPeer(t, "idler", 0)
			noError(t, c.SetWriteDeadline(time.Now().Add(2*timeout)))
			wantTimeout(t, writeForever(c), "write")
		},
		"a pause of just under half is survived": func(t *testing.T, s stack) { survivePause(t, s, timeout*49/100) },
		"any pause is survived with liveness off": func(t *testing.T, s stack) {
			s.config.LivenessTimeout = -1
			survivePause(t, s, timeout+timeout/2)
		},
	}
	onFabric(t, func(t *testing.T, s stack) {
		if !testenv.InVM() { // where so many processes at once could pass for frozen ones
			t.Parallel()
		}
		s.config.LivenessTimeout = timeout
		var running sync.WaitGroup
		for name, test := range cases {
			running.Go(func() { t.Run(name, func(t *testing.T) { test(t, s) }) })
		}
		running.Wait()
	})
}

// frozenPeer's deadline comes before the default liveness timeout would drop the peer.
func frozenPeer(t *testing.T, s stack) duplex {
	peer, c := s.startPeer(t, "idler", 0)
	peer.freeze(t)
	noError(t, c.SetDeadline(time.Now().Add(20*time.Second)))
	return c
}

func survivePause(t *testing.T, s stack, pause time.Duration) {
	peer, c := s.startPeer(t, "echo", 0)
	noError(t, errors.Join(put(c, []byte("before")), get(c, []byte("before"))))
	peer.freeze(t)
	noError(t, put(c, []byte("during")))
	time.Sleep(pause)
	noError(t, peer.Process.Signal(syscall.SIGCONT))
	noError(t, errors.Join(c.CloseWrite(), getLast(c, []byte("during")), peer.Wait()))
}
