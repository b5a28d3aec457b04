package ring

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

const period = 1<<20 + 1

var content = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return append(b, b...)
})

func stretch(offset uint64, size int) []byte { return content()[offset%period:][:size] }

// A lane is one direction of a pair of rings, with the stream that it carries.
type lane struct {
	t          *testing.T
	from, to   *Ring
	memfd      int
	sent, read uint64
	// stopWriting is that of from.
	stopWriting func()
	buf         []byte
}

func socketPair(t *testing.T) [2]int {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	return fds
}

func newLane(t *testing.T) *lane {
	memfd, err := NewSegment()
	must(t, err)
	fds := socketPair(t)
	l := &lane{t: t, memfd: memfd, buf: make([]byte, 100<<10)}
	l.from, err = New(fds[0], memfd, true)
	must(t, err)
	l.to, err = New(fds[1], memfd, false)
	must(t, err)
	l.stopWriting = sync.OnceFunc(l.from.StopWriting)
	t.Cleanup(func() {
		l.stopWriting()
		l.from.StopReading()
		l.to.StopWriting()
		l.to.StopReading()
		_ = unix.Close(memfd)
	})
	return l
}

func (l *lane) write(size int) int {
	b := stretch(l.sent, size)
	n, _ := l.from.Write([][]byte{b[:(size+1)/2], nil, b[(size+1)/2:]}, l.sent)
	l.sent += uint64(n)
	return n
}

func (l *lane) fill() (total int) {
	for n := 1; n > 0; total += n {
		n = l.write(maxRecord)
	}
	return total
}

func (l *lane) take(size int) int {
	n, err := l.to.Read(l.buf[:size], l.read)
	if err != nil || !bytes.Equal(l.buf[:n], stretch(l.read, n)) {
		l.t.Errorf("at offset %d, %d wrong bytes or %v", l.read, n, err)
		l.t.FailNow()
	}
	l.read += uint64(n)
	return n
}

func (l *lane) drain() {
	for l.take(len(l.buf)) > 0 {
	}
	if l.read != l.sent {
		l.t.Fatalf("%d of %d bytes arrived", l.read, l.sent)
	}
}

func TestRingKeepsBytesThroughWrapsAndTrims(t *testing.T) {
	for seed := range uint64(8) {
		r, l := rand.New(rand.NewPCG(seed, 0)), newLane(t)
		// A header has only the low half of an offset.
		l.sent, l.read = 1<<32-100000, 1<<32-100000
		if seed%2 == 1 {
			spendBudget(t)
		}
		for range 5000 {
			size := 1 + r.IntN(1<<r.IntN(17))
			switch action := r.IntN(1000); {
			case action < 100:
				l.from.Ready(path.Room, 0) // which may wrap, with no record behind that
			case action < 500:
				if room := l.from.Ready(path.Room, 0); l.write(size) == 0 && (room || l.read == l.sent) {
					t.Fatalf("seed %d: no room, with %d bytes unread", seed, l.sent-l.read)
				}
			case action < 980:
				ready, unread := l.to.Ready(path.Input, l.read), l.to.Unread()
				if ready != (l.read < l.sent) || uint64(unread) > l.sent-l.read || l.take(size) < min(size, unread) {
					t.Fatalf("seed %d: with %d bytes unread, it said %v and %d", seed, l.sent-l.read, ready, unread)
				}
			case action < 990:
				l.from.Trim()
			default:
				l.drain()
				l.from.Trim()
				l.from.Trim()
			}
		}
		l.drain()
	}
}

type condition struct {
	*Ring
	want   path.Want
	offset uint64
}

func (c condition) Ready() bool { return c.Ring.Ready(c.want, c.offset) }
func (c condition) Arm()        { c.Ring.Arm(c.want) }

func (c condition) park() {
	poller.Default().NewWaiter().Wait(c, poller.Load{Mode: poller.Never}, c.Bell())
}

// Each end has a reader and a writer that sleep on one socket, and nothing else wakes them.
func TestSleepersAreWoken(t *testing.T) {
	spendBudget(t)
	const total = 16 << 20
	there := newLane(t)
	back := &lane{t: t, from: there.to, to: there.from, buf: make([]byte, 8<<10)}
	var wg sync.WaitGroup
	for _, l := range []*lane{there, back} {
		wg.Go(func() {
			for l.sent < total {
				if l.write(min(5000, int(total-l.sent))) == 0 {
					condition{l.from, path.Room, 0}.park()
				}
			}
		})
		wg.Go(func() {
			for l.read < total {
				if l.take(7000) == 0 {
					condition{l.to, path.Input, l.read}.park()
				}
			}
		})
	}
	wg.Wait()
}

func TestPeerIsRungOnlyOnceAndOnlyIfItSleeps(t *testing.T) {
	l := newLane(t)
	for want := range 2 {
		l.write(1)
		l.write(1)
		if n, _ := unix.Read(l.to.fd, l.buf); max(n, 0) != want {
			t.Errorf("it was rung %d times, want %d", n, want)
		}
		l.to.Arm(path.Input)
	}
}

func TestRecordWaitsForTheBytesBeforeIt(t *testing.T) {
	l := newLane(t)
	l.write(10)
	l.sent += 5 // which go by TCP
	l.write(10)
	if n := l.take(100); n != 10 || l.to.Ready(path.Input, l.read) || l.take(100) != 0 {
		t.Fatalf("it read %d bytes, and then up to %d", n, l.read)
	}
	l.read += 5
	l.drain()
}

func TestRingIsOpenOnceThePeerHasStartedAndCaughtUp(t *testing.T) {
	l := newLane(t)
	for i, step := range []func(){func() {}, func() { l.to.Start(func() {}) }, func() { l.write(10); l.take(9) }, l.drain} {
		if step(); l.from.Ready(path.Open, 0) != (i%2 == 1) {
			t.Errorf("after step %d it says %v", i, i%2 == 0)
		}
	}
}

func TestReaderGoesOnUntilThePeerHasStoppedWriting(t *testing.T) {
	l, ended := newLane(t), make(chan struct{}, 2)
	l.to.Start(func() { ended <- struct{}{} })
	cause := errors.New("given up")
	l.to.Fail(cause)
	<-ended
	l.drain()
	l.write(1000)
	l.stopWriting()
	<-ended
	if l.take(999); l.take(999) != 1 || !l.to.Ready(path.Input, l.read) {
		t.Error("the last byte, or the end, did not come")
	}
	if _, err := l.to.Read(l.buf, l.read); !errors.Is(err, path.ErrDone) || !errors.Is(l.to.Err(), cause) {
		t.Errorf("Read gave %v, and Err %v", err, l.to.Err())
	}
}

func TestEndBeforeStartIsTold(t *testing.T) {
	l := newLane(t)
	l.stopWriting()
	testenv.Eventually(t, func() error {
		if !errors.Is(l.to.Err(), path.ErrPeerLeft) {
			return fmt.Errorf("the peer's end gave %w", l.to.Err())
		}
		return nil
	})
	told := make(chan struct{}, 2)
	if l.to.Start(func() { told <- struct{}{} }); len(told) == 0 {
		t.Error("Start did not tell of it")
	}
}

func TestMemoryThatCouldFaultIsRefused(t *testing.T) {
	testenv.CheckLeaks(t)
	for name, c := range map[string]struct {
		size  int64
		seals int
	}{
		"it can shrink": {segmentSize, seals &^ unix.F_SEAL_SHRINK},
		"it is short":   {segmentSize - 1, seals},
		"it is locked":  {segmentSize, seals | unix.F_SEAL_WRITE},
	} {
		fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
		must(t, err)
		must(t, unix.Ftruncate(fd, c.size))
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, c.seals)
		must(t, err)
		fds := socketPair(t)
		if _, err := New(fds[0], fd, false); err == nil {
			t.Errorf("%s, and was taken", name)
		}
		must(t, errors.Join(unix.Close(fd), unix.Close(fds[1])))
	}
}

func TestPeerThatBreaksTheRules(t *testing.T) {
	for name, c := range map[string]struct {
		position uint32
		header   uint64
	}{
		"an empty record":         {0, 7 << 32},
		"one for another offset":  {0, 8 << 32},
		"a long record":           {0, 7<<32 | maxRecord + 1},
		"a record beyond the end": {ringSize - 64, 7<<32 | 64},
	} {
		l := newLane(t)
		l.to.in.position = c.position
		headerAt(l.to.in.ring, c.position).Store(c.header)
		if n, err := l.to.Read(l.buf, 7); n != 0 || !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s: %d bytes, %v", name, n, err)
		}
	}
	for _, released := range []uint32{1, ringSize} {
		l := newLane(t)
		l.from.out.control.released.Store(released)
		if n := l.write(1); n != 0 || !errors.Is(l.from.Err(), syscall.ECONNRESET) {
			t.Errorf("released %d: %d bytes, %v", released, n, l.from.Err())
		}
	}
}

// FuzzRing has the peer store any word in the places that an end looks at, between its calls.
func FuzzRing(f *testing.F) {
	step := func(action byte, word uint64) []byte { return binary.LittleEndian.AppendUint64([]byte{action}, word) }
	f.Add(slices.Concat(step(0, 100), step(1, wrap), step(0, wrap)))
	f.Add(step(0, 1<<32))
	f.Add(slices.Concat(step(3, 1<<14), step(2, 8), step(3, 1<<14), step(2, ringSize-8), step(3, 1), step(4, 0), step(4, 0)))
	f.Fuzz(func(t *testing.T, script []byte) {
		l := newLane(t)
		r, before := l.to, resident.Load()
		var offset uint64
		for ; len(script) >= 9; script = script[9:] {
			switch word := binary.LittleEndian.Uint64(script[1:]); script[0] % 5 {
			case 0:
				headerAt(r.in.ring, r.in.position).Store(offset<<32 ^ word)
			case 1:
				headerAt(r.in.ring, uint32(script[0])/5*headerSize).Store(word)
			case 2:
				r.out.control.released.Store(uint32(word))
			case 3:
				for range 1 + script[0]/5 {
					r.Write([][]byte{stretch(0, 1+int(word%(2*maxRecord)))}, 0)
				}
			case 4:
				r.Trim()
			}
			ready := r.Ready(path.Input, offset)
			n, err := r.Read(l.buf[:1+int(script[0])*100], offset)
			if offset += uint64(n); ready && n == 0 && err == nil {
				t.Fatal("it is ready, and has nothing: its reader would spin")
			}
			if grown := resident.Load() - before; grown >= ringSize || r.out.position > ringSize-headerSize {
				t.Fatalf("it has grown by %d bytes, and writes at %d", grown, r.out.position)
			}
		}
	})
}

// The layout is in the host's byte order, so it has no vector for other machines.
func TestLayout(t *testing.T) {
	l := newLane(t)
	l.to.Start(func() {})
	l.sent, l.read = 0x1_0a0b0c0d, 0x1_0a0b0c0d
	l.write(3)
	l.drain()
	l.to.Arm(path.Input)
	l.from.Arm(path.Room)
	l.from.Arm(path.Input)
	mem := l.to.segment
	for at, want := range map[int]uint32{0: 16, 128: 1, 132: 1, 136: 1, 256 + 128: 1, 256 + 132: 0} {
		if got := binary.NativeEndian.Uint32(mem[at:]); got != want {
			t.Errorf("the word at %d is %d, want %d", at, got, want)
		}
	}
	record := mem[64<<10:]
	if got := binary.NativeEndian.Uint64(record); got != 0x0a0b0c0d_00000003 || !bytes.Equal(record[8:11], stretch(l.sent-3, 3)) || len(record) != 2<<20 {
		t.Errorf("the rings have %d bytes, and start with %x", len(record), record[:16])
	}
}
