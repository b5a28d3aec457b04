//go:build linux

package netpollconn_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"testing"

	"github.com/cloudwego/netpoll"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/netpollconn"
)

const messageSize = 32 << 10

// mlx5 is the model of a real card, on the given pool.
func mlx5(t *testing.T, p *pool.Pool) stack {
	wantLeaked(t, 0)
	return onDevice(t, faulty.Devices["mlx5"], p)
}

func wantLeaked(t *testing.T, want int32) {
	t.Helper()
	if got := netpollconn.Leaked.Load(); got != want {
		t.Fatalf("%d buffers count as leaked, want %d", got, want)
	}
}

func message(fill byte) []byte { return bytes.Repeat([]byte{fill}, messageSize) }

// receive has the peer send a message, and peeks at it.
func receive(t *testing.T, c netpoll.Connection, peer net.Conn, fill byte) []byte {
	t.Helper()
	written := make(chan error, 1)
	go func() {
		_, err := peer.Write(message(fill))
		written <- err
	}()
	p, err := c.Reader().Peek(messageSize)
	if err := errors.Join(err, <-written); err != nil || !bytes.Equal(p, message(fill)) {
		t.Fatalf("the message differs: %v", err)
	}
	return p
}

// borrowReceived returns an unread message that lies in one lent buffer. A connection
// posts large receives only once its traffic calls for them, so that takes several.
func borrowReceived(t *testing.T, c netpoll.Connection, peer net.Conn, fill byte) (p []byte) {
	t.Helper()
	testenv.Eventually(t, func() error {
		p = receive(t, c, peer, fill)
		// If the message was joined from several buffers, this ends their loans.
		_ = c.Reader().Release()
		if lent, _ := netpollconn.Loans(c); lent == 1 {
			return nil
		}
		return errors.Join(errors.New("no message was lent"), c.Reader().Skip(messageSize), c.Reader().Release())
	})
	return must[[]byte](t)(c.Reader().Peek(len(p)))
}

// borrowToSend returns an unflushed message in registered memory. The pool registers
// that in the background, so the first requests may get heap memory.
func borrowToSend(t *testing.T, c netpoll.Connection, fill byte) (p []byte) {
	t.Helper()
	_, before := netpollconn.Loans(c)
	testenv.Eventually(t, func() error {
		// A full buffer's worth cannot share the last one.
		p = must[[]byte](t)(c.Writer().Malloc(60 << 10))[:messageSize]
		if _, lent := netpollconn.Loans(c); lent == before {
			return errors.New("Malloc returned no registered memory")
		}
		return nil
	})
	copy(p, message(fill))
	return p
}

func TestSlicesOutliveTheirConnection(t *testing.T) {
	// This test leaks on purpose, so its pool is not checked.
	s := mlx5(t, pool.New(0))
	t.Cleanup(func() { netpollconn.Leaked.Store(0) })
	collected := make(chan struct{})
	received, unflushed := func() (_, _ []byte) {
		l := s.listen(t)
		defer l.Close()
		peer := s.dial(t, l)
		defer peer.Close()
		accepted := must[net.Conn](t)(l.Accept())
		runtime.AddCleanup(accepted.(*conn.Conn), func(c chan struct{}) { close(c) }, collected)
		c := netpollconn.Wrap(accepted)
		defer c.Close()
		borrowReceived(t, c, peer, 'r')
		return must[[]byte](t)(c.Reader().Next(messageSize)), borrowToSend(t, c, 'w')
	}()
	testenv.Eventually(t, func() error {
		runtime.GC()
		select {
		case <-collected:
			return nil
		default:
			return errors.New("the closed connection is still reachable")
		}
	})
	wantLeaked(t, 2)

	// Had the buffers gone back to the pool, this would reuse them, or else unmap them.
	c, peer := s.pair(t)
	borrowReceived(t, c, peer, 'x')
	borrowToSend(t, c, 'y')
	_, _, _, _ = c.Close(), peer.Close(), c.Reader().Release(), c.Writer().Flush()
	testenv.Eventually(t, func() error {
		if s.backend.Pool.Stats().Buffers > 2 {
			return errors.New("the connections have not given back their own buffers")
		}
		return nil
	})
	s.backend.Pool.Trim()
	if n := s.backend.Pool.Stats().Buffers; n != 2 {
		t.Fatalf("%d buffers are out of the pool, want the 2 that are held", n)
	}
	if !bytes.Equal(received, message('r')) || !bytes.Equal(unflushed, message('w')) {
		t.Error("bytes changed while they were held")
	}
}

func TestLendingStopsWhileTooMuchIsLeaked(t *testing.T) {
	s := mlx5(t, testenv.NewPool(t, 64<<20))
	c, peer := s.pair(t)
	borrowReceived(t, c, peer, 'a')
	_, _ = c.Reader().Skip(messageSize), c.Reader().Release()

	var closed []netpoll.Connection
	for range netpollconn.MaxLeaked / 2 {
		leaker, peer := s.pair(t)
		borrowReceived(t, leaker, peer, 'r')
		borrowToSend(t, leaker, 'w')
		_, _ = leaker.Close(), peer.Close()
		closed = append(closed, leaker)
	}
	wantLeaked(t, netpollconn.MaxLeaked)

	// The open connection still works in both directions, by copying.
	for fill := range byte(20) {
		receive(t, c, peer, fill)
		copy(must[[]byte](t)(c.Writer().Malloc(messageSize)), message(fill))
		if readers, writer := netpollconn.Loans(c); readers+writer > 0 {
			t.Fatalf("past the cap, the reader was lent %d buffers and the writer %d", readers, writer)
		}
		flushed := make(chan error, 1)
		go func() { flushed <- c.Writer().Flush() }()
		got := make([]byte, messageSize)
		must[int](t)(io.ReadFull(peer, got))
		if err := errors.Join(<-flushed, c.Reader().Skip(messageSize), c.Reader().Release()); err != nil || !bytes.Equal(got, message(fill)) {
			t.Fatalf("the reply differs: %v", err)
		}
	}

	// A late Release or Flush ends the loans, even of bytes that are still unread.
	for _, leaker := range closed {
		_ = leaker.Reader().Release()
		if err := leaker.Writer().Flush(); !errors.Is(err, netpoll.ErrConnClosed) {
			t.Fatalf("Flush after Close gave %v", err)
		}
	}
	wantLeaked(t, 0)
	if got := must[[]byte](t)(closed[0].Reader().Next(messageSize)); !bytes.Equal(got, message('r')) {
		t.Error("unread bytes changed when their loan ended")
	}
	borrowReceived(t, c, peer, 'b')
	borrowToSend(t, c, 'c')
	_, _, _ = c.Close(), c.Reader().Release(), c.Writer().Flush()
	wantLeaked(t, 0)
}

func TestLoansCountAsLeakedOnceThePeerHasClosed(t *testing.T) {
	c, peer := mlx5(t, testenv.NewPool(t, 0)).pair(t)
	borrowReceived(t, c, peer, 'r')
	gone := make(chan struct{})
	_ = c.(interface {
		SetOnDisconnect(netpoll.OnDisconnect) error
	}).SetOnDisconnect(func(context.Context, netpoll.Connection) { close(gone) })
	_ = peer.Close()
	<-gone
	wantLeaked(t, 1)
	_ = c.Close()
	wantLeaked(t, 1)
	_ = c.Reader().Release()
	wantLeaked(t, 0)
}

// A program that uses only the methods of net.Conn has no Release to call.
func TestCloseAfterAPartialReadLeaksNothing(t *testing.T) {
	c, peer := mlx5(t, testenv.NewPool(t, 0)).pair(t)
	borrowReceived(t, c, peer, 'a') // so that the next could be lent too
	_, _ = c.Reader().Skip(messageSize), c.Reader().Release()
	must[int](t)(peer.Write(message('r')))
	must[int](t)(io.ReadFull(c, make([]byte, messageSize-1)))
	_ = c.Close()
	wantLeaked(t, 0)
}

func TestReleaseEndsTheLoansThatLenBegan(t *testing.T) {
	c, peer := mlx5(t, testenv.NewPool(t, 0)).pair(t)
	testenv.Eventually(t, func() error {
		_, _ = c.Reader().Skip(c.Reader().Len()), c.Reader().Release()
		must[int](t)(peer.Write(message('r')))
		must[int](t)(peer.Write(message('r')))
		awaitLen(t, c, 2*messageSize)
		if lent, _ := netpollconn.Loans(c); lent == 0 {
			return errors.New("no message was lent")
		}
		return nil
	})
	_, _ = c.Close(), c.Reader().Release()
	wantLeaked(t, 0)
}
