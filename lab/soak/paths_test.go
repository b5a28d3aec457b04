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
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/rpc"
)

// A tiedWorld has servers for tied connections, whose paths fail with no error for the
// program. On the host, shm stands in for RDMA.
type tiedWorld struct {
	*world
	network     string
	config      conn.Config
	echo, calls string

	// mu guards lastCall, the number of the last call that the handler has had.
	mu       sync.Mutex
	lastCall uint64
	// sentCalls belongs to the one job that calls.
	sentCalls uint64
}

func newTiedWorld(t *testing.T, plain *world) *tiedWorld {
	w := &tiedWorld{world: plain, network: "tcp", config: conn.Config{
		Transports: []conn.Transport{conn.RDMA, conn.TCP},
		RDMANets:   []netip.Prefix{netip.MustParsePrefix(plain.fabric.Host + "/32")},
	}}
	if w.fabric.Name == "siw" { // which "tcp" does not use
		w.network = "sluice"
	}
	listen := func(address *string) net.Listener {
		lc := conn.ListenConfig{Config: w.config}
		backend.Inject(&lc, backend.Set{RDMA: w.provider, Loopback: true})
		l, err := lc.Listen(t.Context(), w.network, w.fabric.AnyPort())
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

func (w *tiedWorld) handleOnce(_ context.Context, req []byte) ([]byte, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lastCall++
	if number := binary.BigEndian.Uint64(req); number != w.lastCall {
		return nil, fmt.Errorf("run %d of the handler was for call %d", w.lastCall, number)
	}
	return req, nil
}

// A shakyConn has a device of its own.
type shakyConn struct {
	*conn.Conn
	device *faulty.Provider
}

func (w *tiedWorld) dial(r *rand.Rand, address string) (shakyConn, error) {
	profile := faulty.Devices["mlx5"]
	profile.JitterSeed = r.Uint64()
	device := faulty.Wrap(w.provider, profile)
	d := conn.Dialer{Config: w.config, FallbackDelay: testenv.Patience}
	backend.Inject(&d, backend.Set{RDMA: device, Pool: pool.New(4 << 20), Loopback: true})
	dialled, err := d.Dial(w.network, address)
	if err != nil {
		return shakyConn{}, err
	}
	c := dialled.(*conn.Conn)
	if info := c.Info(); info.Path != conn.RDMA || !info.Tied {
		return shakyConn{}, errors.Join(fmt.Errorf("the dial gave %+v after %v", info, c.Fallbacks()), c.Close())
	}
	return shakyConn{c, device}, nil
}

// breakSoon fails the newest path in a moment, perhaps after it has lost some frames.
func (c shakyConn) breakSoon(r *rand.Rand) {
	all := c.device.Endpoints()
	ep := all[len(all)-1]
	fail := func() { ep.Break(verbs.RetryExceeded) }
	if r.IntN(2) == 0 {
		ep.Silence() // which would hide the completion of a Break
		fail = func() { ep.Inject(verbs.Event{Kind: verbs.Fatal, Err: faulty.ErrRemoved}) }
	}
	time.AfterFunc(time.Duration(r.IntN(20000))*time.Microsecond, fail)
}

// shake repeats work through up to three switches, so it ends on either path.
func (c shakyConn) shake(r *rand.Rand, work func() error) error {
	for done := range uint64(1 + r.IntN(3)) {
		if done%2 == 0 {
			c.breakSoon(r)
		}
		for c.Info().Switches <= done {
			if err := work(); err != nil {
				return fmt.Errorf("with %+v: %w", c.Info(), err)
			}
		}
	}
	return work()
}

func (w *tiedWorld) stream(r *rand.Rand) error {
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

func (w *tiedWorld) call(r *rand.Rand) error {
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
