//go:build linux

package paths

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rpc"
)

// noise repeats with a prime period, so that no loss or repeat of whole buffers can hide.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return append(b, b...)
})

const period = 1<<20 - 3

// noiseAt returns bytes of the one endless stream that all tests send. size is at most period.
func noiseAt(offset int64, size int) []byte { return noise()[offset%period:][:size] }

// readNoise reads from the offset total to the end, which must be orderly, and tells got of each piece.
func readNoise(c io.Reader, total int64, got func(int)) (int64, error) {
	for buf := make([]byte, 64<<10); ; {
		n, err := c.Read(buf)
		if !bytes.Equal(buf[:n], noiseAt(total, n)) {
			return total, fmt.Errorf("a wrong byte is among the %d after %d", n, total)
		}
		total += int64(n)
		got(n)
		if err == io.EOF {
			return total, nil
		}
		if err != nil {
			return total, err
		}
	}
}

const (
	// The pauses leave the guest's two processors enough time for several loads.
	writePause = 50 * time.Millisecond
	callPause  = 300 * time.Millisecond
	callSize   = 300 << 10
)

// A load keeps two connections busy: one with a stream each way, and one with large calls.
type load struct {
	// These come first for alignment. longestGap is between two reads of a stream.
	written, read     [2]atomic.Int64
	answered, handled atomic.Int64
	longestGap        atomic.Duration

	t      *testing.T
	ends   []*conn.Conn
	client *rpc.Client
	stop   context.CancelFunc
	tasks  sync.WaitGroup
	// failure is the first error of a task.
	failure atomic.Error
}

// A turn keeps one scenario in step with those beside it. All lay their cables, then each
// dials alone, and then the loads start: a dial that the guest is too busy for gets TCP.
type turn struct {
	dialing      *sync.Mutex
	laid, joined func()
}

func together(t *testing.T, scenarios map[string]func(*testing.T, turn)) {
	var all, laying, joining sync.WaitGroup
	var dialing sync.Mutex
	laying.Add(len(scenarios))
	joining.Add(len(scenarios))
	for name, scenario := range scenarios {
		laid, joined := sync.OnceFunc(laying.Done), sync.OnceFunc(joining.Done)
		all.Go(func() {
			defer laid() // for one that fails, or does not run
			defer joined()
			t.Run(name, func(t *testing.T) {
				scenario(t, turn{&dialing, func() { laid(); laying.Wait() }, func() { joined(); joining.Wait() }})
			})
		})
	}
	all.Wait()
}

// startLoad returns once everything has moved on RDMA.
func (u turn) startLoad(t *testing.T, network, host string, dialer, listener conn.Config) *load {
	ctx, stop := context.WithCancel(t.Context())
	w := &load{t: t, stop: stop}
	u.laid()
	l := func() net.Listener {
		u.dialing.Lock()
		defer u.dialing.Unlock()
		l := listen(t, network, host+":0", listener)
		for range 2 {
			a, b := joinedPair(t, l, network, host, dialer)
			w.ends = append(w.ends, a, b)
		}
		return l
	}()
	u.joined()
	for i := range 2 {
		w.spawn(func() error { return w.write(ctx, w.ends[i], &w.written[i]) })
		w.spawn(func() error { return w.check(w.ends[1-i], &w.read[i]) })
	}

	cfg := rpc.Config{Checksum: true, TrustPeers: onIWARP(), ReadThreshold: callSize / 2, StallTimeout: testenv.Patience}
	server := rpc.NewServer(&rpc.ServerConfig{Config: cfg})
	server.HandleFunc("echo", w.handle)
	only := &oneConn{Listener: l, c: make(chan net.Conn, 1)}
	only.c <- w.ends[3]
	go server.Serve(only) //nolint:errcheck // its failure fails the calls
	w.client = rpc.NewClient(w.ends[2], &rpc.ClientConfig{Config: cfg})
	t.Cleanup(func() { _, _ = w.client.Close(), server.Close() })
	w.spawn(func() error { return w.call(ctx) })
	w.awaitREAD()
	return w
}

// A oneConn is a listener that first gives out a connection which has been accepted already.
type oneConn struct {
	net.Listener
	c chan net.Conn
}

func (l *oneConn) Accept() (net.Conn, error) {
	select {
	case c := <-l.c:
		return c, nil
	default:
		return l.Listener.Accept()
	}
}

func (w *load) spawn(f func() error) {
	w.tasks.Go(func() {
		if err := f(); err != nil {
			w.failure.CompareAndSwap(nil, err)
		}
	})
}

func (w *load) write(ctx context.Context, c *conn.Conn, written *atomic.Int64) error {
	for ctx.Err() == nil {
		n, err := c.Write(noiseAt(written.Load(), 1+rand.IntN([]int{100, 4 << 10, 100 << 10}[rand.IntN(3)])))
		if err != nil {
			return err
		}
		written.Add(int64(n))
		time.Sleep(writePause)
	}
	return c.CloseWrite()
}

func (w *load) check(c *conn.Conn, read *atomic.Int64) error {
	last := time.Now()
	_, err := readNoise(c, 0, func(n int) {
		w.longestGap.Store(max(w.longestGap.Load(), since(last)))
		last = time.Now()
		read.Add(int64(n))
	})
	return err
}

func (w *load) call(ctx context.Context) error {
	for ctx.Err() == nil {
		number := w.answered.Load() + 1
		sent := append(binary.BigEndian.AppendUint64(nil, uint64(number)), noiseAt(number, callSize)...)
		got, err := w.client.Call(context.Background(), "echo", sent)
		if err != nil {
			return fmt.Errorf("call %d: %w", number, err)
		}
		if !bytes.Equal(got, sent) {
			return fmt.Errorf("call %d had a wrong answer", number)
		}
		w.answered.Inc()
		time.Sleep(callPause)
	}
	return nil
}

func (w *load) handle(_ context.Context, req []byte) ([]byte, error) {
	run := w.handled.Inc()
	if number := int64(binary.BigEndian.Uint64(req)); number != run {
		return nil, fmt.Errorf("run %d of the handler was for call %d", run, number)
	}
	return req, nil
}

// await ends the test early if the load has failed.
func (w *load) await(what string, done func() bool) {
	w.t.Helper()
	testenv.Eventually(w.t, func() error {
		w.t.Helper()
		if err := w.failure.Load(); err != nil {
			w.t.Fatalf("waiting for %s: %v; the ends are %+v", what, err, w.infos())
		}
		if !done() {
			return fmt.Errorf("still waiting for %s; the ends are %+v", what, w.infos())
		}
		return nil
	})
}

func (w *load) infos() (infos []conn.Info) {
	for _, c := range w.ends {
		infos = append(infos, c.Info())
	}
	return infos
}

func (w *load) awaitAll(what string, holds func(conn.Info) bool) {
	w.t.Helper()
	w.await(what, func() bool {
		return !slices.ContainsFunc(w.infos(), func(info conn.Info) bool { return !holds(info) })
	})
}

func (w *load) awaitPath(path conn.Transport) {
	w.t.Helper()
	w.awaitAll(path.String(), func(info conn.Info) bool { return info.Path == path })
}

// awaitTraffic waits for bytes and a call that had not been sent yet.
func (w *load) awaitTraffic() {
	w.t.Helper()
	a, b, calls := w.written[0].Load(), w.written[1].Load(), w.answered.Load()
	w.await("traffic", func() bool { return w.read[0].Load() > a && w.read[1].Load() > b && w.answered.Load() > calls+1 })
}

// awaitREAD is awaitTraffic, with bodies that move by READ in both directions.
func (w *load) awaitREAD() {
	w.t.Helper()
	before := w.client.Stats()
	w.awaitTraffic()
	w.await("a READ each way", func() bool {
		now := w.client.Stats()
		return now.SentByRead > before.SentByRead && now.ReceivedByRead > before.ReceivedByRead
	})
}

// outage breaks the path, sees the load go on over TCP, mends the path and sees it return. The
// guest is too uneven for its times to be held to the aims, so they are only logged.
func (w *load) outage(damage func() (mend func())) {
	w.t.Helper()
	w.longestGap.Store(0)
	mend := damage()
	broken := time.Now()
	w.awaitPath(conn.TCP)
	left := since(broken)
	w.awaitTraffic()
	w.t.Logf("on TCP after %v; the streams paused for %v", left, w.longestGap.Load())
	mend()
	w.awaitReturn()
}

func (w *load) awaitReturn() {
	w.t.Helper()
	mended := time.Now()
	w.awaitPath(conn.RDMA)
	w.t.Logf("on RDMA %v after the repair", since(mended))
	w.awaitREAD()
}

// finish ends the load in order, and checks that all that was sent has come, once.
func (w *load) finish() {
	w.t.Helper()
	w.stop()
	for _, c := range w.ends[:2] {
		must(w.t, c.SetDeadline(time.Now().Add(testenv.Patience)))
	}
	w.tasks.Wait()
	err := w.failure.Load()
	for i := range 2 {
		if written, read := w.written[i].Load(), w.read[i].Load(); written != read {
			err = errors.Join(err, fmt.Errorf("%d bytes were written, and %d read", written, read))
		}
	}
	if answered, handled := w.answered.Load(), w.handled.Load(); answered != handled {
		err = errors.Join(err, fmt.Errorf("the handler ran %d times for %d calls", handled, answered))
	}
	must(w.t, err)
	w.t.Logf("%d KiB streamed, %d calls, %d and %d switches", (w.read[0].Load()+w.read[1].Load())>>10, w.answered.Load(), w.ends[0].Info().Switches, w.ends[2].Info().Switches)
}
