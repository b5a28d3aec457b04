package conn_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"
)

func TestEitherEndMaySpeakFirst(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		client, server := s.pair(t)
		wantWorking(t, client, server)
		client, server = s.pair(t)
		wantWorking(t, server, client)
	})
}

func TestServerSpeaksFirstToASilentClient(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		for range scaled(16) {
			client, server := s.dial(t, l.Addr().String()), s.accept(t, l)
			noError(t, put(server, []byte("220 ready")))
			noError(t, get(client, []byte("220 ready")))
			waitAll(t, spawn(server.Close), spawn(client.Close))
		}
	})
}

// The sizes straddle every likely inline limit and buffer size, less a header.
func TestSizesAroundPowersOfTwo(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		for size := 64; size <= scaled(256<<10); size *= 2 {
			for _, offset := range []int{-33, -32, -24, -17, -16, -15, -8, -1, 0, 1} {
				p := noise(size+offset, size+offset)
				writer := spawn(func() error { return put(a, p) })
				noError(t, get(b, p))
				waitAll(t, writer)
			}
		}
	})
}

func TestLargeWritesBothWaysAtOnce(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		up, down := noise(1, s.bulk()), noise(2, s.bulk())
		waitAll(t,
			spawn(func() error { return putLast(a, up) }), spawn(func() error { return getLast(b, up) }),
			spawn(func() error { return putLast(b, down) }), spawn(func() error { return getLast(a, down) }))
	})
}

func TestUnevenWritesAndReads(t *testing.T) {
	pieces := func(seed uint64, p []byte, f func([]byte) error) error {
		for r := rand.New(rand.NewPCG(seed, 0)); len(p) > 0; {
			n := min(len(p), 1+r.IntN(1<<r.IntN(17)))
			if err := f(p[:n]); err != nil {
				return err
			}
			p = p[n:]
		}
		return nil
	}
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		data := noise(3, s.bulk()/2)
		writer := spawn(func() error { return pieces(1, data, func(p []byte) error { return put(a, p) }) })
		noError(t, pieces(2, data, func(p []byte) error { return get(b, p) }))
		waitAll(t, writer)
	})
}

// No later call pushes out the tail of the burst, so the library must do it.
func TestBurstOfSmallWritesArrivesUnaided(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		data := noise(4, scaled(4000))
		for i := range data {
			noError(t, put(a, data[i:i+1]))
		}
		noError(t, get(b, data))
	})
}

func TestConcurrentWritesDoNotInterleave(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		const writers, rounds = 4, 3
		a, b := s.pair(t)
		size := s.bulk() / 16
		var tasks []task
		for id := range writers {
			tasks = append(tasks, spawn(func() (err error) {
				p := bytes.Repeat([]byte{byte(id)}, size)
				for i := 0; i < rounds && err == nil; i++ {
					err = put(a, p)
				}
				return err
			}))
		}
		record, seen := make([]byte, size), map[byte]int{}
		for range writers * rounds {
			_, err := io.ReadFull(b, record)
			noError(t, err)
			if bytes.Count(record, record[:1]) != size {
				t.Fatal("one Write's bytes are mixed with another's")
			}
			seen[record[0]]++
			if seen[record[0]] > rounds {
				t.Fatalf("writer %d has too many records", record[0])
			}
		}
		waitAll(t, tasks...)
	})
}

func TestConcurrentReadsSeeEachByteOnce(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		data := noise(5, scaled(256<<10))
		tasks := []task{spawn(func() error { return putLast(a, data) })}
		var shares [4][]byte
		for i := range shares {
			tasks = append(tasks, spawn(func() (err error) {
				shares[i], err = io.ReadAll(b)
				return err
			}))
		}
		waitAll(t, tasks...)
		var balance [256]int
		for _, v := range data {
			balance[v]++
		}
		for _, v := range bytes.Join(shares[:], nil) {
			balance[v]--
		}
		if balance != [256]int{} {
			t.Fatal("the readers together did not get the bytes that were written")
		}
	})
}

func TestEmptyCallsDoNothing(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		emptyRead := func() {
			t.Helper()
			if n, err := b.Read(nil); n != 0 || err != nil {
				t.Fatalf("an empty Read returned %d, %v", n, err)
			}
		}
		emptyRead()
		noError(t, put(a, nil))
		reader := spawn(func() error { return readError(b) }).blocked(t)
		noError(t, putLast(a, []byte("xy")))
		waitAll(t, reader)
		emptyRead()
		noError(t, getLast(b, []byte("y")))
		emptyRead()
	})
}

func TestWriteDoesNotKeepTheSlice(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		data := noise(6, s.bulk()/4)
		reader := spawn(func() error { return get(b, data) })
		for rest, size := data, 1; len(rest) > 0; size *= 3 {
			p := bytes.Clone(rest[:min(size, len(rest))])
			noError(t, put(a, p))
			clear(p)
			rest = rest[len(p):]
		}
		waitAll(t, reader)
	})
}

func TestStalledDirectionLeavesTheOtherFree(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		stalled := spawn(func() error { return writeForever(a) }).blocked(t)
		data := noise(7, s.bulk()/4)
		waitAll(t, spawn(func() error { return put(b, data) }), spawn(func() error { return get(a, data) }))
		noError(t, a.SetWriteDeadline(longAgo))
		wantTimeout(t, stalled.wait(t), "write")
	})
}

// Programs written for TCP count on its buffering, as when both ends write before they read.
func TestBothEndsWriteBeforeEitherReads(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for _, c := range []struct{ piece, size int }{{1, scaled(8000)}, {1000, 60_000}, {60_000, 60_000}} {
			a, b := s.pair(t)
			data := noise(8, c.size)
			noError(t, errors.Join(putPieces(a, data, c.piece), putPieces(b, data, c.piece)))
			noError(t, errors.Join(get(b, data), get(a, data)))
			wantWorking(t, a, b)
		}
	})
}

func TestEndsWithDifferentSettings(t *testing.T) {
	onStacks(t, demandingStacks(), func(t *testing.T, s stack) {
		tiny, huge := s, s
		tiny.config.RecvDepth, tiny.config.SendDepth = 3, 1
		huge.config.RecvDepth, huge.config.SendDepth, huge.config.WindowSize = 64, 64, 64<<20
		for _, ends := range [][2]stack{{tiny, huge}, {huge, tiny}} {
			l := ends[0].listen(t)
			a, b := ends[1].dial(t, l.Addr().String()), s.accept(t, l)
			data := noise(9, scaled(256<<10))
			waitAll(t,
				spawn(func() error { return putLast(a, data) }), spawn(func() error { return getLast(b, data) }),
				spawn(func() error { return putLast(b, data) }), spawn(func() error { return getLast(a, data) }))
		}
	})
}

// Only the connection orders the accesses to shared. The race detector accepts
// that of a socket, so programs that pass with TCP must pass here.
func TestWriteHappensBeforeRead(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		rounds, shared := scaled(400), 0
		play := func(c duplex, parity int) error {
			token := []byte{0}
			for turn := range rounds {
				if turn%2 != parity {
					if _, err := c.Read(token); err != nil {
						return err
					}
					continue
				}
				if shared != turn {
					return fmt.Errorf("turn %d sees the value %d", turn, shared)
				}
				shared++
				if err := put(c, token); err != nil {
					return err
				}
			}
			return nil
		}
		waitAll(t, spawn(func() error { return play(a, 0) }), spawn(func() error { return play(b, 1) }))
	})
}
