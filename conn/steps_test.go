//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// echoAll serves l until it closes.
func echoAll(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			_, _ = io.Copy(c, c)
		}()
	}
}

// converse is a whole connection to echoAll. The pause makes both ends arm their CQs.
func converse(c net.Conn, err error) error {
	if err != nil {
		return err
	}
	defer c.Close()
	_ = c.SetDeadline(patience())
	if err := put(c, []byte("hello")); err != nil {
		return err
	}
	return get(c, []byte("hello"))
}

func TestEachStepFailsInTurn(t *testing.T) {
	checkLeaksOnHost(t)
	for _, step := range faulty.Steps {
		for _, side := range []string{"dialer", "listener"} {
			if side == "dialer" && step == "Accept" || side == "listener" && (step == "Resolve" || step == "Connect") {
				continue
			}
			t.Run(side+"/"+step, func(t *testing.T) {
				hosts := map[string]*faultyStack{"dialer": newFaultyStack(t, faulty.Profile{}), "listener": newFaultyStack(t, faulty.Profile{})}
				l := hosts["listener"].listen(t)
				go echoAll(l)
				hosts[side].FailStep(step)
				err := converse(hosts["dialer"].tryDial(l.Addr().String()))
				if err == nil || errors.Is(err, os.ErrDeadlineExceeded) || side == "dialer" && !strings.Contains(err.Error(), syscall.ENOMEM.Error()) {
					t.Errorf("got %v", err)
				}
				hosts[side].FailStep("")
				noError(t, converse(hosts["dialer"].tryDial(l.Addr().String())))
			})
		}
	}
}

// The provider's own steps take descriptors, so each fails when that one is the last.
func TestEachDescriptorIsTheLastInTurn(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		go echoAll(l)
		noError(t, converse(s.tryDial(l.Addr().String())))
		var limit syscall.Rlimit
		noError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		for spare, failures := 0, 0; ; spare++ {
			testenv.Eventually(t, func() error { return noneOpen(s.transport) })
			lowered := syscall.Rlimit{Cur: min(256, limit.Cur), Max: limit.Max}
			if spare == 0 {
				lowered.Cur = 3 // so that none comes free as an earlier connection is torn down
			}
			noError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &lowered))
			var filler []*os.File
			for f, err := os.Open(os.DevNull); err == nil; f, err = os.Open(os.DevNull) {
				filler = append(filler, f)
			}
			for _, f := range filler[:spare] {
				_ = f.Close()
			}
			// A listener with no descriptor leaves the dial waiting, as on TCP.
			d := s.dialer()
			d.Timeout = 25 * moment
			err := converse(d.Dial(s.network, l.Addr().String()))
			noError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
			for _, f := range filler[spare:] {
				_ = f.Close()
			}
			noError(t, converse(s.tryDial(l.Addr().String())))
			if err == nil && failures > 0 {
				return
			}
			t.Logf("%d descriptors: %v", spare, err)
			failures++
			if spare == 0 && !strings.Contains(fmt.Sprint(err), "ulimit -n") || spare == 30 {
				t.Fatalf("with %d descriptors: %v", spare, err)
			}
		}
	})
}

func noneOpen(transport conn.Transport) error {
	if conn.ReadTotals().Transports[transport].Open > 0 {
		return errors.New("a connection is still open")
	}
	return nil
}

func TestDeviceRemovedUnderLoad(t *testing.T) {
	checkLeaksOnHost(t)
	client, server := newFaultyStack(t, faulty.Devices["mlx5"]), newFaultyStack(t, faulty.Devices["bnxt_re"])
	l := server.listen(t)
	var near, far []task
	for range 4 {
		c, peer := client.dial(t, l.Addr().String()), server.accept(t, l)
		far = append(far, spawn(func() error { return writeForever(c) }))
		noError(t, errorOf(io.CopyN(io.Discard, peer, 100<<10)))
		near = append(near, spawn(func() error { return errorOf(io.Copy(io.Discard, peer)) }), spawn(func() error { return writeForever(peer) }))
	}
	accepting := spawn(func() error { return errorOf(l.Accept()) })
	server.Remove()
	for _, call := range near {
		if err := call.wait(t); err == nil || !strings.Contains(err.Error(), "device was removed") {
			t.Errorf("on the removed device: %v", err)
		}
	}
	for _, call := range far {
		wantFatal(t, call.wait(t), "write", syscall.ECONNRESET)
	}
	// The listener waits for the device to come back.
	accepting.blocked(t)
	noError(t, l.Close())
	wantError(t, accepting.wait(t), net.ErrClosed)
}

func errorOf[T any](_ T, err error) error { return err }
