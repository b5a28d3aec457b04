//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// withPool returns s with a pool of its own, which must be empty when t ends.
func (s stack) withPool(t *testing.T, limit int64) (stack, *pool.Pool) {
	p := testenv.NewPool(t, limit)
	s.backend.Pool = p
	return s, p
}

func heldBytes(p *pool.Pool) int64 {
	p.Trim()
	stats := p.Stats()
	return stats.PinnedBytes + stats.UnpinnedBytes
}

// floodAll sends size bytes each way on every pair at once.
func floodAll(t *testing.T, pairs [][2]duplex, size int) {
	t.Helper()
	var tasks []task
	for i, pair := range pairs {
		data := noise(i, size)
		for _, c := range pair {
			tasks = append(tasks, spawn(func() error { return put(c, data) }), spawn(func() error { return get(c, data) }))
		}
	}
	waitAll(t, tasks...)
}

func TestManyConnectionsShareASmallPool(t *testing.T) {
	onStacks(t, []stack{rdmaStack(), rdmaStack().smallest()}, func(t *testing.T, s stack) {
		s, _ = s.withPool(t, 4<<20)
		l := s.listen(t)
		var pairs [][2]duplex
		for range 24 {
			pairs = append(pairs, [2]duplex{s.dial(t, l.Addr().String()), s.accept(t, l)})
		}
		floodAll(t, pairs, s.bulk()/16)
	})
}

func TestFullPoolRefusesNewConnectionsAndSlowsOldOnes(t *testing.T) {
	for _, short := range []string{"listener", "dialer"} {
		t.Run(short, func(t *testing.T) {
			onStacks(t, []stack{rdmaStack()}, func(t *testing.T, s stack) {
				const limit = 256 << 10
				listener, dialer, want := s, s, syscall.ECONNREFUSED
				if short == "listener" {
					listener, _ = s.withPool(t, limit)
				} else {
					dialer, _ = s.withPool(t, limit)
					want = syscall.ENOMEM
				}
				l := listener.listen(t)
				var pairs [][2]duplex
				for {
					c, err := dialer.tryDial(l.Addr().String())
					if err != nil {
						wantFatal(t, err, "dial", want)
						break
					}
					pairs = append(pairs, [2]duplex{s.adopt(t, c, err), s.accept(t, l)})
					if len(pairs) > limit/pool.Alignment {
						t.Fatal("more connections were admitted than the pool has pages")
					}
				}
				if len(pairs) == 0 {
					t.Fatal("no connection fits")
				}
				floodAll(t, pairs, scaled(256<<10))

				for _, pair := range pairs {
					noError(t, errors.Join(pair[0].Close(), pair[1].Close()))
				}
				// Teardown may end after Close has returned.
				testenv.Eventually(t, func() error {
					c, err := dialer.tryDial(l.Addr().String())
					if err == nil {
						wantWorking(t, s.adopt(t, c, err), s.accept(t, l))
					}
					return err
				})
			})
		})
	}
}

func TestMemoryShrinksAfterABurst(t *testing.T) {
	onStacks(t, []stack{rdmaStack()}, func(t *testing.T, s stack) {
		s, p := s.withPool(t, 6<<20)
		a, b := s.pair(t)
		wantWorking(t, a, b)
		idle := heldBytes(p)
		testenv.Eventually(t, func() error {
			floodAll(t, [][2]duplex{{a, b}}, s.bulk()/2)
			if busy := heldBytes(p); busy <= idle {
				return fmt.Errorf("a busy connection holds %d bytes, and an idle one %d", busy, idle)
			}
			return nil
		})
		testenv.Eventually(t, func() error {
			if held := heldBytes(p); held > idle {
				return fmt.Errorf("%d bytes are held after the burst, and %d before it", held, idle)
			}
			return nil
		})
		floodAll(t, [][2]duplex{{a, b}}, s.bulk()/8)
	})
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector allocates")
	}
	inTurn(t, without(allStacks(), func(s stack) bool { return s.joins != asked }), func(t *testing.T, s stack) {
		for _, size := range []int{64, 64 << 10} {
			a, b := s.pair(t)
			echo := spawn(func() error {
				for p := make([]byte, size); ; {
					if _, err := io.ReadFull(b, p); err != nil {
						return err
					}
					if err := put(b, p); err != nil {
						return err
					}
				}
			})
			p := make([]byte, size)
			roundTrip := func() {
				noError(t, put(a, p))
				_, err := io.ReadFull(a, p)
				noError(t, err)
			}
			if n := testenv.Allocs(roundTrip); n != 0 {
				t.Errorf("a round trip of %d bytes allocates %v times", size, n)
			}
			noError(t, a.Close())
			if err := echo.wait(t); err != io.EOF {
				t.Fatal(err)
			}
		}
	})
}

func TestIdleConnectionKeepsNoBulk(t *testing.T) {
	t.Parallel() // it waits for the trimming
	a, b := rdmaStack().pair(t)
	idle := max(conn.StatusOf(a).Stats.RegisteredBytes, conn.StatusOf(b).Stats.RegisteredBytes)
	waitAll(t, flow(a, b, noise(0, scaled(4<<20)), 64<<10)...)
	noError(t, errors.Join(put(a, noise(0, 60<<10)), get(b, noise(0, 60<<10))))
	testenv.Eventually(t, func() error {
		if x, y := conn.StatusOf(a).Stats.RegisteredBytes, conn.StatusOf(b).Stats.RegisteredBytes; max(x, y) > idle {
			return fmt.Errorf("the ends hold %d and %d bytes, and %d when they were new", x, y, idle)
		}
		return nil
	})
}
