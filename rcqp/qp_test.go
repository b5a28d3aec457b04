package rcqp_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rcqp"
)

func TestBoundaries(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const limit = 200_001
		sizes := []int{0, 0, 1, 0, limit, limit - 1, limit}
		for _, edge := range []int{64, 256, 512, 2 << 10, 4 << 10, 8 << 10, 16 << 10, 64 << 10, 68 << 10} {
			sizes = append(sizes, edge-21, edge-20, edge-19, edge-4, edge-1, edge, edge+1)
		}
		for name, cfg := range map[string]cm.Config{
			"default": {MaxMessageSize: limit},
			"tight":   {MaxMessageSize: limit, WindowSize: 1 << 10, RecvDepth: 3, SendDepth: 1},
			"parking": {MaxMessageSize: limit, Poll: "never"},
		} {
			t.Run(name, func(t *testing.T) {
				a, b := on.pair(t, cfg)
				ctx := patient(t)
				sent := spawn(func() (err error) {
					for _, size := range sizes {
						p := pattern(size)
						err = errors.Join(err, a.Send(ctx, p))
						clear(p)
					}
					return err
				})
				for _, size := range sizes {
					expect(t, b, pattern(size))
				}
				noError(t, <-sent)
				wantAlive(t, a, b)
			})
		}
	})
}

func TestMaxMessageSizeIsTheLesser(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		for _, c := range []struct{ dialer, listener, want int }{{0, 0, 1 << 20}, {5, 0, 5}, {256 << 20, 3000, 3000}} {
			a, b := on.connect(t, cm.Config{MaxMessageSize: c.dialer}, cm.Config{MaxMessageSize: c.listener})
			for from, to := range map[*rcqp.QP]*rcqp.QP{a: b, b: a} {
				if got := from.MaxMessageSize(); got != c.want {
					t.Fatalf("%+v: MaxMessageSize is %d", c, got)
				}
				over := make([]byte, c.want+1)
				wantError(t, from.Send(patient(t), over), rcqp.ErrTooLarge)
				_, err := from.SendBatch(patient(t), [][]byte{{1}, over})
				wantError(t, err, rcqp.ErrTooLarge)
				_, err = from.NewBuffer(len(over))
				wantError(t, err, rcqp.ErrTooLarge)
				send(t, from, pattern(c.want))
				expect(t, to, pattern(c.want))
			}
			wantAlive(t, a, b)
		}
	})
}

// numbered returns a message whose size and bytes follow from its first four.
func numbered(n int) []byte {
	size := []int{1, 9, 70, 1, 3000, 2, 1, 20_000}[n%8]
	return bytes.Repeat(binary.LittleEndian.AppendUint32(nil, uint32(n)), size)
}

func numberOf(m rcqp.Message) (int, error) {
	if len(m.Bytes()) < 4 {
		return 0, fmt.Errorf("got a message of %d bytes", len(m.Bytes()))
	}
	n := int(binary.LittleEndian.Uint32(m.Bytes()))
	if !bytes.Equal(m.Bytes(), numbered(n)) {
		return 0, fmt.Errorf("message %d is damaged", n)
	}
	return n, m.Release()
}

// With impatience, most calls that wait are ended by their context, and made again.
func TestConcurrentSendersAndReceivers(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		for name, timeout := range map[string]time.Duration{"patient": testenv.Patience, "impatient": 100 * time.Microsecond} {
			t.Run(name, func(t *testing.T) {
				const senders, receivers = 8, 4
				each, ctx := scaled(160), patient(t)
				a, b := on.pair(t, cm.Config{MaxMessageSize: 80_000, WindowSize: 1 << 10})
				persist := func(call func(context.Context) error) error {
					for d := timeout; ; d *= 2 {
						attempt, cancel := context.WithTimeout(ctx, d)
						err := call(attempt)
						cancel()
						if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
							return err
						}
					}
				}
				seen := make([]atomic.Int32, senders*each)
				received := together(receivers, func(int) error {
					var last [senders]int
					for {
						var m rcqp.Message
						err := persist(func(ctx context.Context) (err error) {
							m, err = b.Recv(ctx)
							return err
						})
						if err == io.EOF {
							return nil
						} else if err != nil {
							return err
						}
						n, err := numberOf(m)
						if err != nil {
							return err
						}
						if n < last[n/each] {
							return fmt.Errorf("message %d came after %d", n, last[n/each])
						}
						last[n/each] = n
						seen[n].Inc()
					}
				})
				sent := together(senders, func(sender int) (err error) {
					for i := 0; i < each && err == nil; i++ {
						err = persist(func(ctx context.Context) error { return a.Send(ctx, numbered(sender*each+i)) })
					}
					return err
				})
				noError(t, errors.Join(sent(), a.Close(), received()))
				for n := range seen {
					if times := seen[n].Load(); times != 1 {
						t.Fatalf("message %d came %d times", n, times)
					}
				}
			})
		}
	})
}

func TestSlowReceiverHoldsSenderBack(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const window = 8 << 10
		for _, size := range []int{0, 1000} {
			a, b := on.pair(t, cm.Config{MaxMessageSize: 1000, WindowSize: window})
			fit, ctx, hello := uint64(window/(size+prefixSize)), patient(t), counters(a).BytesWritten
			full := hello + fit*uint64(size+prefixSize)
			sent := spawn(func() (err error) {
				for i := uint64(0); i < 2*fit && err == nil; i++ {
					err = a.Send(ctx, make([]byte, size))
				}
				return err
			})
			awaitWritten(t, a, full)
			send(t, b, []byte("the other direction works"))
			expect(t, a, []byte("the other direction works"))
			if n := counters(a).BytesWritten; n != full+needSize {
				t.Fatalf("%d bytes were sent into a window of %d", n-hello, window)
			}
			for range 2 * fit {
				expect(t, b, make([]byte, size))
			}
			noError(t, <-sent)
		}
	})
}

// fullPair returns a pair whose window from a to b is filled by two copies of p.
func (on fabric) fullPair(t *testing.T) (a, b *rcqp.QP, p []byte) {
	p = pattern(20_000)
	a, b = on.pair(t, cm.Config{MaxMessageSize: len(p), WindowSize: 1 << 10})
	send(t, a, p)
	send(t, a, p)
	return a, b, p
}

func TestCancelledSendSendsNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b, p := on.fullPair(t)
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		wantError(t, b.Send(cancelled, []byte("before it began")), context.Canceled)

		ctx, written := patient(t), counters(a).BytesWritten
		first := spawn(func() error { return a.Send(ctx, []byte("first in line")) })
		awaitWritten(t, a, written)
		wantError(t, a.Send(brief(t), []byte("waiting for its turn")), context.DeadlineExceeded)

		expect(t, b, p)
		expect(t, b, p)
		expect(t, b, []byte("first in line"))
		noError(t, <-first)
		wantAlive(t, a, b)

		a, b, p = on.fullPair(t)
		wantError(t, a.Send(brief(t), []byte("waiting for the window")), context.DeadlineExceeded)
		expect(t, b, p)
		expect(t, b, p)
		wantAlive(t, a, b)
	})
}

func TestBegunMessageGoesWhole(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const size = beyondBuffers
		a, b := on.pair(t, cm.Config{MaxMessageSize: size})
		thaw := freeze(t, b, a)
		p := pattern(size)
		await(t, "a Send that begins before its context ends", func() bool { return a.Send(timed(t, 100*time.Millisecond), p) == nil })
		clear(p)
		wantError(t, a.Send(brief(t), p[:100_000]), context.DeadlineExceeded)

		thaw()
		expect(t, b, pattern(size))
		wantAlive(t, a, b)
	})
}

func TestCancelledRecvLosesNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		_, err := b.Recv(brief(t))
		if err != context.DeadlineExceeded { //nolint:errorlint // it is promised bare
			t.Fatalf("got the error %v", err)
		}
		// The message comes in pieces, of which the first is half its length.
		rest := []byte("\x05\x00\x00\x00hello")
		for _, n := range []int{2, 4} {
			read := counters(b).BytesRead
			_, err = streamOf(a).Write(rest[:n])
			noError(t, err)
			rest = rest[n:]
			await(t, "the piece", func() bool {
				_, err = b.Recv(brief(t))
				wantError(t, err, context.DeadlineExceeded)
				return counters(b).BytesRead == read+uint64(n)
			})
		}
		_, err = streamOf(a).Write(rest)
		noError(t, err)
		expect(t, b, []byte("hello"))
		wantAlive(t, a, b)
	})
}

func TestBrokenFramingEndsTheConnection(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		for name, tail := range map[string]string{"too large": "\x0b\x00\x00\x00", "cut short": "\x05\x00\x00\x00he"} {
			t.Run(name, func(t *testing.T) {
				a, b := on.pair(t, cm.Config{MaxMessageSize: 10})
				_, err := streamOf(a).Write([]byte("\x02\x00\x00\x00ok" + tail))
				noError(t, errors.Join(err, a.Close()))
				expect(t, b, []byte("ok"))
				for range 2 {
					_, err = b.Recv(patient(t))
					wantError(t, err, syscall.ECONNRESET)
				}
			})
		}
	})
}

func TestHeldMessagesHoldUpNoOther(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{MaxMessageSize: 2000, WindowSize: 1 << 10, RecvDepth: 3})
		var held []rcqp.Message
		for size := 1900; size < 2000; size++ {
			send(t, a, pattern(size))
			m, err := b.Recv(patient(t))
			noError(t, err)
			held = append(held, m)
		}
		noError(t, errors.Join(a.Close(), b.Close()))
		for i, m := range held {
			wantBytes(t, m.Bytes(), pattern(1900+i))
		}
	})
}

func TestDoubleRelease(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		send(t, a, []byte("old"))
		send(t, a, []byte("new"))
		old, err := b.Recv(patient(t))
		noError(t, errors.Join(err, old.Release()))
		next, err := b.Recv(patient(t))
		noError(t, err)
		for _, stale := range []rcqp.Message{old, {}} {
			wantError(t, stale.Release(), rcqp.ErrReleased)
			if stale.Bytes() != nil {
				t.Error("a message that is not held has bytes")
			}
		}
		wantBytes(t, next.Bytes(), []byte("new"))
		noError(t, next.Release())
	})
}

func TestBatchesTakeFewFrames(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		wantAlive(t, a, b)
		batch := make([][]byte, 200)
		for i := range batch {
			batch[i] = pattern(i % 20)
		}
		before := counters(a).FramesSent
		n, err := a.SendBatch(patient(t), batch)
		if n != len(batch) || err != nil {
			t.Fatalf("sent %d: %v", n, err)
		}
		if frames := counters(a).FramesSent - before; frames > 8 {
			t.Errorf("%d messages took %d frames", len(batch), frames)
		}
		into := make([]rcqp.Message, 150)
		if _, err := b.RecvBatch(patient(t), into[:0]); err == nil {
			t.Error("RecvBatch with no room succeeded")
		}
		for want, calls := batch, 0; len(want) > 0; calls++ {
			n, err := b.RecvBatch(patient(t), into)
			if err != nil || calls > 8 {
				t.Fatalf("call %d received %d of %d: %v", calls, n, len(want), err)
			}
			for i := range n {
				wantBytes(t, into[i].Bytes(), want[i])
			}
			want = want[n:]
		}
	})
}

func TestBatchesDoNotInterleave(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const senders, each = 4, 24
		a, b := on.pair(t, cm.Config{MaxMessageSize: 80_000, WindowSize: 1 << 10})
		ctx := patient(t)
		sent := together(senders, func(sender int) error {
			var batch [][]byte
			for i := range each {
				batch = append(batch, numbered(sender*each+i))
			}
			_, err := a.SendBatch(ctx, batch)
			return err
		})
		for range senders {
			m, err := b.Recv(ctx)
			noError(t, err)
			first, err := numberOf(m)
			noError(t, err)
			for i := 1; i < each; i++ {
				expect(t, b, numbered(first+i))
			}
		}
		noError(t, sent())
	})
}

func TestCancelledBatchCountsWhatItSent(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{MaxMessageSize: 508, WindowSize: 1 << 10})
		ctx, cancel := context.WithCancel(patient(t))
		defer cancel()
		p, n, hello := pattern(508), 0, counters(a).BytesWritten
		sent := spawn(func() (err error) {
			n, err = a.SendBatch(ctx, [][]byte{p, p, p, p})
			return err
		})
		awaitWritten(t, a, hello+1<<10)
		cancel()
		wantError(t, <-sent, context.Canceled)
		if n != 2 {
			t.Fatalf("it counted %d messages, want 2", n)
		}
		expect(t, b, p)
		expect(t, b, p)
		wantAlive(t, a, b)
	})
}

func TestEOFAfterClose(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		send(t, b, []byte("never received"))
		sizes := []int{3, 300_000, 0}
		for _, size := range sizes {
			send(t, a, pattern(size))
		}
		noError(t, a.Close())
		for _, size := range sizes {
			expect(t, b, pattern(size))
		}
		for range 2 {
			if _, err := b.Recv(patient(t)); err != io.EOF {
				t.Fatalf("got %v, want io.EOF", err)
			}
		}
		wantError(t, b.Send(patient(t), nil), syscall.EPIPE)
		noError(t, b.Close())

		_, recvErr := a.Recv(patient(t))
		_, exposeErr := a.Expose(patient(t), make([]byte, 1))
		for _, err := range []error{recvErr, exposeErr, a.Send(patient(t), nil), a.Close()} {
			wantError(t, err, net.ErrClosed)
		}
	})
}

// A closed socket would answer the peer's frames with a reset, and drop what it has not sent.
func TestMessagesOutlastAPeerThatGoesOnSending(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		p, count := pattern(64<<10), 4+scaled(12)
		for range count {
			send(t, a, p)
		}
		noError(t, a.Close())
		_ = b.Send(patient(t), p[:1]) // which may know of the close
		for range count {
			expect(t, b, p)
		}
		_, err := b.Recv(patient(t))
		wantError(t, err, io.EOF)
	})
}

func TestCloseEndsBlockedCalls(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b, p := on.fullPair(t)
		ctx, written := patient(t), counters(a).BytesWritten
		sent := spawn(func() error { return a.Send(ctx, p) })
		received := spawn(func() error {
			_, err := a.Recv(ctx)
			return err
		})
		awaitWritten(t, a, written)
		noError(t, a.Close())
		wantError(t, <-sent, net.ErrClosed)
		wantError(t, <-received, net.ErrClosed)
		expect(t, b, p)
		expect(t, b, p)
		_, err := b.Recv(ctx)
		wantError(t, err, io.EOF)
	})
}

func TestMessagesOutlastALostPeer(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		read := counters(b).BytesRead
		send(t, a, []byte("last words"))
		await(t, "their arrival", func() bool { return counters(b).BytesRead > read })
		streamOf(a).Abort()
		expect(t, b, []byte("last words"))
		_, err := b.Recv(patient(t))
		wantError(t, err, syscall.ECONNRESET)
		wantError(t, b.Send(patient(t), nil), syscall.ECONNRESET)
	})
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		if race.Enabled || testenv.Modelled() {
			t.Skip("the race detector and the card models allocate")
		}
		for name, ctx := range map[string]context.Context{"background": context.Background(), "cancellable": patient(t)} {
			for _, poll := range []string{"auto", "never"} {
				t.Run(name+"/"+poll, func(t *testing.T) {
					a, b := on.bare().pair(t, cm.Config{Poll: poll})
					expose(t, b, pattern(1)) // so that its messages come through the goroutine that serves
					echo := spawn(func() error {
						for {
							m, err := b.Recv(ctx)
							if err == nil {
								err = errors.Join(b.Send(ctx, m.Bytes()), m.Release())
							}
							if err != nil {
								return err
							}
						}
					})
					for _, size := range []int{64, 32 << 10} {
						p, into := make([]byte, size), make([]rcqp.Message, 4)
						round := func() {
							noError(t, a.Send(ctx, p))
							_, err := a.SendBatch(ctx, [][]byte{p, nil})
							noError(t, err)
							buf, err := a.NewBuffer(size)
							noError(t, err)
							noError(t, a.SendBuffer(ctx, buf, size))
							for left := 4; left > 0; {
								n, err := a.RecvBatch(ctx, into)
								noError(t, err)
								for _, m := range into[:n] {
									noError(t, m.Release())
								}
								left -= n
							}
						}
						if n := testenv.Allocs(round); n != 0 {
							t.Errorf("a round with %d bytes allocates %v times", size, n)
						}
					}
					noError(t, a.Close())
					wantError(t, <-echo, io.EOF)
				})
			}
		}
	})
}

// beyondBuffers is more than a ring and two sockets hold.
const beyondBuffers = 24 << 20

func TestWindowIsThereWhileNeitherEndReceives(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{WindowSize: 2 * beyondBuffers})
		p := pattern(1 << 20)
		for _, q := range []*rcqp.QP{a, b} {
			for range scaled(beyondBuffers / len(p)) {
				send(t, q, p)
			}
		}
		for range scaled(beyondBuffers / len(p)) {
			expect(t, a, p)
			expect(t, b, p)
		}
	})
}

func TestAllOfTheWindowIsThereAfterEarlierTraffic(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const fit = 8
		p := pattern(1000)
		a, b := on.pair(t, cm.Config{MaxMessageSize: len(p), WindowSize: fit * (len(p) + prefixSize)})
		for _, count := range []int{3, fit, 1, fit} {
			for range count {
				send(t, a, p)
			}
			for range count {
				expect(t, b, p)
			}
		}
	})
}

func TestCloseWaitsForABegunMessage(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		p := pattern(beyondBuffers)
		begin := func(closeTimeout time.Duration) (a, b *rcqp.QP, thaw func()) {
			a, b = on.pair(t, cm.Config{MaxMessageSize: len(p), CloseTimeout: closeTimeout})
			thaw = freeze(t, b, a)
			await(t, "a Send that begins before its context ends", func() bool { return a.Send(timed(t, 100*time.Millisecond), p) == nil })
			return a, b, thaw
		}
		a, b, thaw := begin(testenv.Patience)
		closed := spawn(a.Close)
		thaw()
		expect(t, b, p)
		_, err := b.Recv(patient(t))
		wantError(t, err, io.EOF)
		noError(t, <-closed)

		a, b, thaw = begin(50 * time.Millisecond)
		if a.Close() == nil {
			t.Error("Close did not report the message that it lost")
		}
		thaw()
		_, err = b.Recv(patient(t))
		wantError(t, err, syscall.ECONNRESET)
	})
}

// Small messages take a shorter way on shared memory, beside all else that writes.
func TestSmallMessagesKeepTheirPlace(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const senders = 3
		a, b := on.pair(t, cm.Config{MaxMessageSize: 1000, WindowSize: 16 << 10})
		ctx, each, data := patient(t), scaled(3000), pattern(5000)
		_, r := expose(t, a, data)
		sent := together(senders+1, func(sender int) (err error) {
			for i := 0; i < each && err == nil; i++ {
				m := binary.LittleEndian.AppendUint32(nil, uint32(sender*each+i))
				switch {
				case sender == senders && i%50 == 0:
					err = read(ctx, b, r, 0, data)
				case sender == senders:
				case i%100 == 0:
					err = a.Send(ctx, bytes.Repeat(m, 250))
				default:
					err = a.Send(ctx, m)
				}
			}
			return err
		})
		var next [senders]int
		for range senders * each {
			m, err := b.Recv(ctx)
			noError(t, err)
			n := int(binary.LittleEndian.Uint32(m.Bytes()))
			if n%each != next[n/each] {
				t.Fatalf("sender %d's message %d came in place of %d", n/each, n%each, next[n/each])
			}
			next[n/each]++
		}
		noError(t, sent())
		wantAlive(t, a, b)
	})
}
