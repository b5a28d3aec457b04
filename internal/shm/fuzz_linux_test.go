package shm

import (
	"bytes"
	"encoding/binary"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

func FuzzGreeting(f *testing.F) {
	f.Add(greeting{kind: greetConnect, params: verbs.ConnParams{Private: []byte("private")}}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		g, err := parseGreeting(b)
		if err != nil {
			return
		}
		if again, err := parseGreeting(g.encode()); err != nil || again.dialed != g.dialed || !bytes.Equal(again.params.Private, g.params.Private) {
			t.Errorf("%+v came back as %+v, %v", g, again, err)
		}
	})
}

// FuzzRing takes scribbles of seven bytes: where, and a word. A peer makes them in
// the shared memory over and over, while a QP sends, receives, READs and is read.
func FuzzRing(f *testing.F) {
	scribble := func(area byte, offset uint16, word uint32) []byte {
		return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint16([]byte{area}, offset), word)
	}
	f.Add(bytes.Join([][]byte{scribble(0, 0, 1<<kindShift|20), scribble(0, 8, 3<<kindShift|8), scribble(0, 12, 2<<kindShift|16)}, nil))
	f.Add(bytes.Join([][]byte{scribble(0, 0, 1<<kindShift|100), scribble(0, 0, 1<<kindShift|0xffffff), scribble(0, 28, 4<<kindShift)}, nil))
	f.Add(bytes.Join([][]byte{scribble(2, 0, 0xfffffff0), scribble(2, 1, 0x7fffffff), scribble(2, 34, 10), scribble(1, 0, 1)}, nil))
	f.Fuzz(func(t *testing.T, script []byte) {
		// Mapped memory is also what keeps the race detector from the intended races.
		segment, err := unix.Mmap(-1, 0, segmentSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
		must(t, err)
		defer unix.Munmap(segment) //nolint:errcheck // it is mapped
		q := newQP(segment, 0, roomy, 128, -1)
		q.readDepth = 2
		q.out.ctl.posted.store(1 << 20)

		var stop atomic.Bool
		passes := make(chan struct{})
		go func() {
			defer close(passes)
			areas := [][]byte{q.in.mem, q.out.mem, segment[:2*controlSize], q.in.mem[ringSize-4096:]}
			for !stop.Load() {
				for s := script; len(s) >= 7; s = s[7:] {
					area := areas[s[0]%4]
					copy(area[4*int(binary.LittleEndian.Uint16(s[1:]))%len(area):], s[3:7])
				}
				select {
				case passes <- struct{}{}:
				default:
				}
			}
		}()
		<-passes
		defer func() {
			for stop.Store(true); len(passes) == 0; {
				if _, more := <-passes; !more {
					return
				}
			}
		}()
		exercise(t, q)
	})
}

// exercise checks that nothing is written beside a READ's target, that nothing is
// sent from beside a window, and that no message exceeds its receive.
func exercise(t *testing.T, q *qp) {
	const recvSize = 256
	secret := []byte("a secret")
	mem := bytes.Repeat(secret, 24)
	clear(mem[64:128])
	region := register(t, mem, verbs.LocalWrite|verbs.WindowBind)
	window, err := q.NewWindow()
	must(t, err)
	defer func() { must(t, q.CloseWindow(window)) }()
	wrs := recvs(t, 8, recvSize)
	err = q.Post(wrs, []verbs.SendWR{
		{ID: 100, Op: verbs.OpBind, Buf: mem[64:96], Region: region, Window: window},
		{ID: 100, Op: verbs.OpRead, Buf: mem[96:128], Region: region, Signal: true},
	})
	out := make([]verbs.Completion, 16)
	for round := 0; round < 200 && err == nil; round++ {
		var n int
		n, _, err = q.Poll(out)
		for _, c := range out[:n] {
			if c.Status == verbs.Success && c.ID < 100 {
				if len(bytes.Clone(c.View)) != c.Size || c.Size > recvSize {
					t.Fatalf("a message of %d bytes", c.Size)
				}
				_ = q.Post(wrs[:1], nil) // the QP may have failed
			}
		}
		if err == nil {
			err = send(q, make([]byte, 1+round*40), true)
		}
		if round%50 == 0 {
			q.Trim(false)
		}
	}
	if outside := bytes.Repeat(secret, 8); !bytes.Equal(mem[:64], outside) || !bytes.Equal(mem[128:], outside) {
		t.Error("memory beside the target of a READ has changed")
	}
	if bytes.Contains(q.out.mem[:64<<10], bytes.Repeat(secret, 2)) {
		t.Error("memory beside a window was sent")
	}
}
