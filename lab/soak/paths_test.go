//go:build linux

package soak

import (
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

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/rpc"
)

// A shakyWorld has servers for connections whose paths fail, with no error for the program.
type shakyWorld struct {
	*world
	provider    verbs.Provider
	echo, calls string

	// mu guards lastCall, the number of the last call that the handler has had.
	mu       sync.Mutex
	lastCall uint64
	// sentCalls belongs to the one job that calls.
	sentCalls uint64
}

func newShakyWorld(t *testing.T, plain *world) *shakyWorld {
	w := &shakyWorld{world: plain, provider: testenv.RDMA().Provider(t)}
	listen := func(address *string) net.Listener {
		var lc conn.ListenConfig
		backend.Inject(&lc, testenv.RDMA().Backend())
		l, err := lc.Listen(t.Context(), "sluice", testenv.RDMA().AnyPort())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = l.Close() })
		*address = l.Addr().String()
		return l
	}
	go echoAll(listen(&w.echo))
	server := rpc.NewServer(&rpc.ServerConfig{Config: rpcConfig})
	server.HandleFunc("echo", w.handleOnce)
	go server.Serve(listen(&w.calls)) //nolint:errcheck // its failure fails the calls
	t.Cleanup(func() { _ = server.Close() })
	return w
}

func (w *shakyWorld) handleOnce(_ context.Context, req []byte) ([]byte, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lastCall++
	if number := binary.BigEndian.Uint64(req); number != w.lastCall {
		return nil, fmt.Errorf("run %d of the handler was for call %d", w.lastCall, number)
	}
	return req, nil
}

// A shakyConn is on a device of its own, or if that is nil, on the ring.
type shakyConn struct {
	*conn.Conn
	device *faulty.Provider
}

func (w *shakyWorld) dial(r *rand.Rand, address string) (c shakyConn, err error) {
	d, want, network := conn.Dialer{}, conn.SHM, []string{"tcp", "sluice"}[r.IntN(2)]
	if testenv.InVM() || r.IntN(2) == 0 {
		profile := faulty.Devices["mlx5"]
		profile.JitterSeed = r.Uint64()
		c.device, want = faulty.Wrap(w.provider, profile), conn.RDMA
		d.Config = onRDMA(backend.Set{RDMA: c.device, Pool: pool.New(4 << 20), Loopback: !testenv.InVM()})
	}
	if testenv.RDMA().Name == "siw" { // which "tcp" does not use
		network = "sluice"
	}
	dialled, err := d.Dial(network, address)
	if err != nil {
		return c, err
	}
	c.Conn = dialled.(*conn.Conn)
	if c.Transport() != want {
		return c, errors.Join(fmt.Errorf("the dial on %s gave %v, and not %v: %v", network, c.Transport(), want, c.Fallbacks()), c.Close())
	}
	return c, nil
}

// breakSoon fails the path in a moment, perhaps after it has lost some frames.
func (c shakyConn) breakSoon(r *rand.Rand) {
	if c.device == nil {
		if p := stream.Of(c.Conn).Path(); p != nil {
			soon(r, func() { p.Fail(errors.New("the test broke it")) })
		}
		return
	}
	// The newest endpoint may be that of a question to the listener, and not the path's.
	for _, ep := range slices.DeleteFunc(c.device.Endpoints(), (*faulty.Endpoint).Destroyed) {
		fail := func() { ep.Break(verbs.RetryExceeded) }
		if r.IntN(2) == 0 {
			ep.Silence() // which would hide the completion of a Break
			fail = func() { ep.Inject(verbs.Event{Kind: verbs.Fatal, Err: faulty.ErrRemoved}) }
		}
		soon(r, fail)
	}
}

// shake repeats work through up to three switches, so it ends on either path.
func (c shakyConn) shake(r *rand.Rand, work func() error) error {
	for done := range uint64(1 + r.IntN(3)) {
		if done%2 == 0 {
			c.breakSoon(r)
		}
		for start := time.Now(); c.Info().Switches <= done; {
			if time.Since(start) > testenv.Patience {
				return fmt.Errorf("switch %d does not come: %+v, after %v", done+1, c.Info(), c.Fallbacks())
			}
			if err := work(); err != nil {
				return fmt.Errorf("with %+v: %w", c.Info(), err)
			}
		}
	}
	return work()
}

func (w *shakyWorld) stream(r *rand.Rand) error {
	c, err := w.dial(r, w.echo)
	if err != nil {
		return err
	}
	err = c.shake(r, func() error { return w.roundTrip(r, c) })
	c.breakSoon(r) // which may fall into the close
	err = errors.Join(err, w.roundTrip(r, c), c.CloseWrite())
	rest, endErr := io.ReadAll(c)
	return errors.Join(err, endErr, w.check(rest, nil), c.Close())
}

func (w *shakyWorld) call(r *rand.Rand) error {
	c, err := w.dial(r, w.calls)
	if err != nil {
		return err
	}
	client := rpc.NewClient(c.Conn, &rpc.ClientConfig{Config: rpcConfig})
	defer client.Close()
	return c.shake(r, func() error {
		w.sentCalls++
		sent := append(binary.BigEndian.AppendUint64(nil, w.sentCalls), w.someBytes(r)...)
		got, err := client.Call(context.Background(), "echo", sent)
		if err == nil && len(got) != len(sent) {
			return errWrongBytes
		}
		return errors.Join(err, w.check(got, sent))
	})
}
