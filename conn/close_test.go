//go:build unix

package conn_test

import (
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// firstWriteError writes a byte at a time until the peer's close shows.
func firstWriteError(t *testing.T, c net.Conn) (err error) {
	t.Helper()
	testenv.Eventually(t, func() error {
		err = put(c, []byte{0})
		if err == nil {
			return errors.New("writes to a closed peer go on succeeding")
		}
		return nil
	})
	return err
}

func TestAbandonedConnectionIsClosed(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		// Nothing refers to a connection once this has returned.
		abandon := func(c net.Conn, err error) {
			noError(t, err)
			noError(t, errors.Join(s.join(c), put(c, []byte("last words"))))
		}
		abandon(s.tryDial(l.Addr().String()))
		kept := []duplex{s.joining(lazily).accept(t, l), s.dial(t, l.Addr().String())}
		abandon(l.Accept())
		for _, c := range kept {
			reader := spawn(func() error { return getLast(c, []byte("last words")) })
			testenv.Eventually(t, func() error {
				if runtime.GC(); len(reader) == 0 {
					return errors.New("the connection is still open")
				}
				return nil
			})
			waitAll(t, reader)
		}
	})
}

func TestCloseDeliversToALateReader(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for _, dialerCloses := range []bool{true, false} {
			a, b := s.pair(t)
			if !dialerCloses {
				a, b = b, a
			}
			data := noise(1, smallWindow)
			noError(t, put(a, data))
			noError(t, a.Close())
			time.Sleep(moment) // for the disconnection to arrive too
			noError(t, getLast(b, data))
			noError(t, getLast(b, nil))
			noError(t, b.Close())
		}
	})
}

func TestCloseWakesThePeersRead(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		reader := spawn(func() error { return getLast(b, nil) }).blocked(t)
		noError(t, a.Close())
		waitAll(t, reader)
	})
}

func TestCallsAfterCloseGiveErrClosed(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		local, remote := a.LocalAddr().String(), a.RemoteAddr().String()
		noError(t, put(b, []byte("ab")))
		noError(t, get(a, []byte("a")))
		noError(t, a.SetDeadline(longAgo))
		noError(t, a.Close())
		for _, call := range []struct {
			op  string
			err error
		}{
			{"read", readError(a)},
			{"write", put(a, []byte("x"))},
			{"write", put(a, nil)},
			{"close", a.Close()},
			{"close", a.CloseRead()},
			{"close", a.CloseWrite()},
			{"set", a.SetDeadline(patience())},
			{"set", a.SetReadDeadline(patience())},
			{"set", a.SetWriteDeadline(patience())},
			{"set", a.SetLinger(0)},
		} {
			wantOpError(t, call.err, call.op, net.ErrClosed)
			if !strings.HasSuffix(call.err.Error(), "use of closed network connection") {
				t.Errorf("%q has lost the text that programs match", call.err)
			}
		}
		if a.LocalAddr().String() != local || a.RemoteAddr().String() != remote {
			t.Errorf("Close changed the addresses to %v and %v", a.LocalAddr(), a.RemoteAddr())
		}
	})
}

func TestCloseWakesEveryBlockedCall(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, _ := s.pair(t)
		read, write := func() error { return readError(a) }, func() error { return writeForever(a) }
		readers, writers := []task{spawn(read), spawn(read)}, []task{spawn(write), spawn(write).blocked(t)}
		noError(t, a.Close())
		for i := range 2 {
			wantOpError(t, readers[i].wait(t), "read", net.ErrClosed)
			wantOpError(t, writers[i].wait(t), "write", net.ErrClosed)
		}
	})
}

func TestReadAfterCloseDoesNotWaitForTheUnsentBytes(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		s.config.CloseTimeout = time.Hour
		a, _ := s.pair(t)
		fillUntilTimeout(t, a, "write", a.Write)
		noError(t, a.Close())
		for range 3 {
			wantOpError(t, spawn(func() error { return readError(a) }).wait(t), "read", net.ErrClosed)
			time.Sleep(moment / 4)
		}
	})
}

func TestWriteBrokenByCloseCountsExactly(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		chunk, total := make([]byte, 1<<20), 0
		writer := spawn(func() error {
			for {
				n, err := a.Write(chunk)
				total += n
				if err != nil {
					return err
				}
			}
		}).blocked(t)
		noError(t, a.Close())
		wantOpError(t, writer.wait(t), "write", net.ErrClosed)
		noError(t, getLast(b, make([]byte, total)))
	})
}

func TestOneOfManyClosesSucceeds(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		succeeded := 0
		for _, closer := range []task{spawn(a.Close), spawn(a.Close), spawn(a.Close), spawn(a.Close)} {
			if err := closer.wait(t); err == nil {
				succeeded++
			} else {
				wantOpError(t, err, "close", net.ErrClosed)
			}
		}
		if succeeded != 1 {
			t.Errorf("%d calls of Close succeeded", succeeded)
		}
		noError(t, getLast(b, nil))
	})
}

func TestBothEndsCloseAtOnce(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		for i := range scaled(48) {
			a, b := s.dial(t, l.Addr().String()), s.accept(t, l)
			if i%2 == 1 {
				noError(t, errors.Join(put(a, []byte("unread")), put(b, []byte("unread"))))
			}
			waitAll(t, spawn(a.Close), spawn(b.Close))
		}
	})
}

func TestWriteAfterThePeersClose(t *testing.T) {
	// A question that crosses the close draws the reset, as the first write would.
	onStacks(t, without(allStacks(), func(s stack) bool { return s.joins == racing }), func(t *testing.T, s stack) {
		a, b := s.pair(t)
		if s.network == "sluice" { // and so would a greeting that is still to go
			wantWorking(t, a, b)
		}
		noError(t, b.Close())
		noError(t, getLast(a, nil))
		noError(t, put(a, []byte("the first write succeeds")))
		err := firstWriteError(t, a)
		if errors.Is(err, syscall.ECONNRESET) {
			err = put(a, []byte{0}) // some kernels report the reset once
		}
		wantFatal(t, err, "write", syscall.EPIPE)
		if !strings.Contains(err.Error(), "broken pipe") {
			t.Errorf("%q has lost the text that programs match", err)
		}
		noError(t, a.Close())
	})
}

func TestPeersCloseWakesABlockedWrite(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		writer := spawn(func() error { return writeForever(a) }).blocked(t)
		noError(t, b.Close())
		wantFatal(t, writer.wait(t), "write", syscall.EPIPE, syscall.ECONNRESET)
	})
}

func TestCloseWithUnreadInputResets(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		noError(t, put(b, []byte("ab")))
		noError(t, get(a, []byte("a")))
		reply := noise(2, 1000)
		noError(t, put(a, reply))
		noError(t, a.Close())
		noError(t, get(b, reply))
		err := readError(b)
		wantFatal(t, err, "read", syscall.ECONNRESET)
		if !strings.Contains(err.Error(), "reset by peer") {
			t.Errorf("%q has lost the text that programs match", err)
		}
		noError(t, b.Close())
	})
}

func TestZeroLingerResets(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		wantWorking(t, a, b)
		reader := spawn(func() error { return readError(b) }).blocked(t)
		noError(t, a.SetLinger(0))
		noError(t, a.Close())
		wantFatal(t, reader.wait(t), "read", syscall.ECONNRESET)
		wantFatal(t, firstWriteError(t, b), "write", syscall.EPIPE, syscall.ECONNRESET)
	})
}

func TestOtherLingersCloseInOrder(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for _, seconds := range []int{-1, 30} {
			a, b := s.pair(t)
			noError(t, errors.Join(a.SetLinger(0), a.SetLinger(seconds), put(a, []byte("last")), a.Close()))
			noError(t, getLast(b, []byte("last")))
		}
	})
}

// TCP reports a reset once and EOF from then on.
func TestResetNeverTurnsIntoEOF(t *testing.T) {
	onSluice(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		noError(t, errors.Join(a.SetLinger(0), a.Close()))
		for range 3 {
			wantFatal(t, readError(b), "read", syscall.ECONNRESET)
		}
		if _, err := b.WriteTo(io.Discard); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("WriteTo returned %v, want ECONNRESET", err)
		}
	})
}

// The kernel reports the reset to one call, which may be a Write or a record of the library's.
func TestResetThatAWriteHasTakenIsNotEOF(t *testing.T) {
	onSluice(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		for range scaled(8) {
			a, b := s.dial(t, l.Addr().String()), s.accept(t, l)
			reader := spawn(func() error { return readError(b) })
			noError(t, errors.Join(a.SetLinger(0), a.Close()))
			wantFatal(t, firstWriteError(t, b), "write", syscall.EPIPE, syscall.ECONNRESET)
			wantFatal(t, reader.wait(t), "read", syscall.ECONNRESET)
		}
	})
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		noError(t, putLast(a, []byte("request")))
		noError(t, a.CloseWrite())
		wantFatal(t, put(a, []byte("x")), "write", syscall.EPIPE)
		noError(t, getLast(b, []byte("request")))
		reply := noise(3, s.bulk())
		writer := spawn(func() error { return putLast(b, reply) })
		noError(t, getLast(a, reply))
		waitAll(t, writer)
		noError(t, errors.Join(a.Close(), b.Close()))
	})
}

func TestCloseWriteNeedsNoRoom(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		sent, _ := fillUntilTimeout(t, a, "write", a.Write)
		waitAll(t, spawn(a.CloseWrite))
		noError(t, getLast(b, sent))
	})
}

func TestCloseWriteWakesABlockedWrite(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, _ := s.pair(t)
		writer := spawn(func() error { return writeForever(a) }).blocked(t)
		noError(t, a.CloseWrite())
		wantFatal(t, writer.wait(t), "write", syscall.EPIPE)
	})
}

func TestCloseReadEndsOneDirection(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		reader := spawn(func() error { return getLast(a, nil) }).blocked(t)
		noError(t, a.CloseRead())
		waitAll(t, reader)
		noError(t, getLast(a, nil))
		data := noise(4, s.bulk()/4)
		writer := spawn(func() error { return putLast(a, data) })
		noError(t, getLast(b, data))
		waitAll(t, writer)
	})
}
