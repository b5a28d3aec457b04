//go:build unix

package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func acceptError(l net.Listener) error {
	c, err := l.Accept()
	if c != nil {
		return errors.Join(errors.New("Accept returned a connection"), c.Close())
	}
	return err
}

func TestConnectionWorksBeforeAccept(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		c := s.dial(t, l.Addr().String())
		data := noise(1, smallWindow)
		noError(t, put(c, data))
		noError(t, c.Close())
		noError(t, getLast(s.accept(t, l), data))
	})
}

func TestAcceptDeadline(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		accept := func() error { return acceptError(l) }
		deadline := time.Now().Add(moment)
		noError(t, l.SetDeadline(deadline))
		wantTimeout(t, spawn(accept).wait(t), "accept")
		if time.Now().Before(deadline) {
			t.Error("the deadline fired early")
		}

		noError(t, l.SetDeadline(time.Time{}))
		waiter := spawn(accept).blocked(t)
		noError(t, l.SetDeadline(longAgo))
		wantTimeout(t, waiter.wait(t), "accept")

		// A past deadline beats a waiting connection, and does not lose it.
		c := s.dial(t, l.Addr().String())
		for range 10 {
			wantTimeout(t, accept(), "accept")
		}
		noError(t, l.SetDeadline(patience()))
		wantWorking(t, c, s.accept(t, l))
	})
}

func TestListenerClose(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		address := l.Addr().String()
		client, server := s.dial(t, address), s.accept(t, l)
		accept := func() error { return acceptError(l) }
		waiters := []task{spawn(accept), spawn(accept).blocked(t)}
		noError(t, l.Close())
		for _, waiter := range append(waiters, spawn(accept)) {
			wantFatal(t, waiter.wait(t), "accept", net.ErrClosed)
		}
		wantOpError(t, l.Close(), "close", net.ErrClosed)
		if err := l.SetDeadline(patience()); !errors.Is(err, net.ErrClosed) {
			t.Errorf("SetDeadline returned %v, want net.ErrClosed", err)
		}

		c, err := s.tryDial(address)
		wantFatal(t, err, "dial", syscall.ECONNREFUSED)
		if c != nil {
			t.Error("a refused dial returned a connection")
		}
		wantWorking(t, client, server)
	})
}

func TestListenerCloseResetsTheBacklog(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		c := s.dial(t, l.Addr().String())
		reader := spawn(func() error { return readError(c) }).blocked(t)
		noError(t, l.Close())
		wantFatal(t, reader.wait(t), "read", syscall.ECONNRESET)
	})
}

func TestListenerCloseAmongDials(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for round := range scaled(16) {
			l := s.listen(t)
			var dialers []task
			for range 4 {
				dialers = append(dialers, spawn(func() error {
					c, err := s.tryDial(l.Addr().String())
					if err != nil {
						return err
					}
					defer c.Close()
					_ = s.join(c) // which fails if the listener has gone first
					// A listener that closes during the handshake leaves a connection that only a byte ends.
					return errors.Join(c.SetDeadline(patience()), put(c, []byte{0}), readError(c))
				}))
			}
			time.Sleep(time.Duration(round) * 100 * time.Microsecond)
			noError(t, l.Close())
			for _, dialer := range dialers {
				if err := dialer.wait(t); !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
					t.Fatalf("got %v, want a refusal or a reset", err)
				}
			}
		}
	})
}

// Beyond the Backlog, connections wait in the kernel's.
func TestBacklogIsBounded(t *testing.T) {
	onStacks(t, demandingStacks(), func(t *testing.T, s stack) {
		const backlog = 3
		lc := s.listenConfig()
		lc.Backlog = backlog
		l, err := lc.Listen(s.ctx, s.network, s.anyPort())
		noError(t, err)
		defer l.Close()
		noError(t, l.(acceptor).SetDeadline(patience()))
		for range 2 { // accepting makes room again
			var clients []duplex
			for range backlog {
				clients = append(clients, s.dial(t, l.Addr().String()))
			}
			if d := s.dialer(); onIWARP() { // where the dialer asks in band, and waits as on TCP
				d.Timeout = 25 * moment
				wantTimeout(t, errorOf(d.Dial(s.network, l.Addr().String())), "dial")
			} else {
				wantFatal(t, errorOf(d.Dial(s.network, l.Addr().String())), "dial", syscall.ECONNREFUSED)
			}
			if stats := l.(*conn.Listener).Stats(); stats.Waiting != backlog {
				t.Errorf("the listener says %+v", stats)
			}
			for _, c := range clients {
				wantWorking(t, c, s.accept(t, l))
			}
			// The refused dial's connection takes a place until the listener has seen it end.
			wantNothingToAccept(t, l.(acceptor))
			wantIdle(t, l)
		}
	})
}

// acceptPeerOf skips the connections of other dialers, which may or may not be handed out.
func acceptPeerOf(t *testing.T, s stack, l net.Listener, client net.Conn) duplex {
	t.Helper()
	for {
		c, err := l.Accept()
		if err != nil || c.RemoteAddr().String() == client.LocalAddr().String() {
			return s.adopt(t, c, err)
		}
		_ = c.Close()
	}
}

func TestResetInTheBacklogDoesNotEndAccept(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		quitter, c := s.dial(t, l.Addr().String()), s.dial(t, l.Addr().String())
		noError(t, errors.Join(quitter.SetLinger(0), quitter.Close()))
		wantWorking(t, c, acceptPeerOf(t, s, l, c))
	})
}

func TestConcurrentAcceptsAndDials(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		const workers = 4
		l, rounds := s.listen(t), scaled(24)
		serve := func(int) error {
			c, err := l.Accept()
			if err != nil {
				return err
			}
			noDeadline := c.SetDeadline(patience())
			_, err = io.Copy(c, c)
			return errors.Join(noDeadline, err, c.Close())
		}
		call := func(seed int) error {
			c, err := s.tryDial(l.Addr().String())
			if err != nil {
				return err
			}
			data := noise(seed, 1000)
			return errors.Join(c.SetDeadline(patience()), putLast(c.(duplex), data), getLast(c, data), c.Close())
		}
		var tasks []task
		for _, f := range []func(int) error{call, serve} { // a server waits for good once a call has failed
			for worker := range workers {
				tasks = append(tasks, spawn(func() (err error) {
					for i := 0; i < rounds && err == nil; i++ {
						err = f(worker*rounds + i)
					}
					return err
				}))
			}
		}
		waitAll(t, tasks...)
	})
}

func TestContextEndsNothingThatItMade(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		ctx, cancel := context.WithCancel(s.ctx)
		s.ctx = ctx
		l := s.listen(t)
		c := s.dial(t, l.Addr().String())
		cancel()
		wantWorking(t, c, s.accept(t, l))
		s.ctx = context.Background()
		wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
	})
}

func TestDialWithAnEndedContext(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		ctx, cancel := context.WithCancel(s.ctx)
		cancel()
		_, err := s.dialFrom(ctx, nil, l.Addr().String())
		wantFatal(t, err, "dial", context.Canceled)

		ctx, cancel = context.WithDeadline(s.ctx, longAgo)
		defer cancel()
		_, err = s.dialFrom(ctx, nil, l.Addr().String())
		if !asOpError(t, err, "dial", context.DeadlineExceeded).Timeout() {
			t.Errorf("%v is not a timeout", err)
		}
	})
}

func TestDialCancelledAtEveryStage(t *testing.T) {
	onJoined(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		// The delay grows until it no longer cuts the dial short.
		for delay := 10 * time.Microsecond; ; delay += delay / 3 {
			ctx, cancel := context.WithCancel(s.ctx)
			timer := time.AfterFunc(delay, cancel)
			c, err := s.dialFrom(ctx, nil, l.Addr().String())
			timer.Stop()
			cancel()
			if err == nil {
				wantWorking(t, s.adopt(t, c, err), acceptPeerOf(t, s, l, c))
				return
			}
			wantFatal(t, err, "dial", context.Canceled)
		}
	})
}

// A join may call the listener on TCP, and that call is never the program's.
func TestJoinEndedAtEveryStageLeavesNothingToAccept(t *testing.T) {
	onStacks(t, choosingStacks(racing), func(t *testing.T, s stack) {
		l := s.listen(t)
		for delay, joined := 10*time.Microsecond, false; !joined; delay += delay / 8 {
			client, server := s.dial(t, l.Addr().String()), s.joining(lazily).accept(t, l)
			wantMirrored(t, client, server, l.Addr().String())
			time.Sleep(delay)
			joined = conn.StatusOf(client).Info.Tied
			noError(t, errors.Join(client.Close(), getLast(server, nil), server.Close()))
		}
		wantNothingToAccept(t, l)
	})
}

func wantNothingToAccept(t *testing.T, l acceptor) {
	t.Helper()
	noError(t, l.SetDeadline(time.Now().Add(moment)))
	wantTimeout(t, acceptError(l), "accept")
	noError(t, l.SetDeadline(patience()))
}

// wantIdle waits until no handshake or connection is left in l's backlog.
func wantIdle(t *testing.T, l net.Listener) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if stats := l.(*conn.Listener).Stats(); stats.Waiting != 0 {
			return fmt.Errorf("the listener says %+v", stats)
		}
		return nil
	})
}
