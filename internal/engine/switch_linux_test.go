package engine_test

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// card fills receives and keeps send buffers until they complete, as a device does.
var card = faulty.Profile{CopiesViews: true, InlineLimit: 48}

func wantToEOF(t *testing.T, c *engine.Conn, want []byte) {
	t.Helper()
	if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read %d bytes and %v, want the %d that were written", len(got), err, len(want))
	}
}

func TestEvictedFramesAreSentAgainUnchanged(t *testing.T) {
	p, tight := device(t, card), config(t)
	tight.Queues.Pool = testenv.NewPool(t, 200<<10)
	r := newTieRig(t, [2]*faulty.Provider{p, p}, [2]engine.Config{tight, config(t)})
	a, b := r.startBoth()
	until(t, "large frames take each other's buffers", func() bool {
		check(t, pass(a, b, 1<<20))
		return a.Counters().Evictions > 0
	})
	check(t, errors.Join(pass(a, b, 1<<20), pass(b, a, 1)))

	r.newest[listening].Silence()
	data := content()[:300<<10]
	check(t, errorOf(a.Write(data)))
	kill(r.newest[listening])
	check(t, a.CloseWrite())
	wantToEOF(t, b, data)
}

func TestConnectionGoesOnUntiedWhenTCPEnds(t *testing.T) {
	r := rigOn(t, card, config(t))
	a, b := r.startBoth()
	check(t, errors.Join(pass(a, b, 10), r.sockets[dialing].CloseWrite()))
	until(t, "both ends are untied", func() bool { return !a.Paths().Tied && !b.Paths().Tied })
	check(t, errors.Join(pass(a, b, 200<<10), pass(b, a, 200<<10)))
	if r.offer(nil) {
		t.Error("an untied connection took a new path")
	}
	kill(r.first[dialing].Link.Endpoint().(*faulty.Endpoint))
	if _, err := a.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the loss of the only path gave %v", err)
	}
}

func TestWindowThatCannotBeClosedCostsOnlyThePath(t *testing.T) {
	cfg := config(t)
	cfg.Queues.Pool = pool.New(0) // which never gets that path's buffers back
	r := rigOn(t, faulty.Profile{EditLimits: func(l *verbs.Limits) { l.Invalidates = false }}, cfg)
	a, b := r.startBoth()
	if testenv.InVM() || a.Memory().Device.Limits().Windows == verbs.NoWindows {
		t.Skip("it needs windows that end with their QP")
	}
	e, err := expose(t, a, make([]byte, 4096))
	check(t, err)
	r.devices[dialing].FailStep("CloseWindow")
	_ = e.Revoke() // the device may not let go of the memory either
	r.awaitPath(true, 1)
	check(t, errors.Join(pass(a, b, 10), pass(b, a, 10)))
}

func TestKeyOfAnEarlierPathIsNeverUsed(t *testing.T) {
	r := rigOn(t, card, config(t))
	a, b := r.startBoth()
	e, err := expose(t, a, make([]byte, 4096))
	check(t, err)
	dst := make([]byte, 4096)
	target, err := b.Memory().Target(dst)
	check(t, err)
	defer target.Release()
	for switches, change := range []func(){func() { kill(r.newest[dialing]) }, func() { r.offer(nil) }} {
		change()
		r.awaitPath(switches == 0, uint64(switches+1))
		if err := b.Fetch(t.Context(), dst, &target, e.Range); !errors.Is(err, engine.ErrPathChanged) {
			t.Errorf("after %d switches, the READ gave %v", switches+1, err)
		}
	}
	check(t, errors.Join(e.Revoke(), pass(a, b, 10)))
}

// stallCloseWrite queues more on TCP than the kernel takes, and starts a CloseWrite that waits for that.
func stallCloseWrite(t *testing.T, c *engine.Conn) <-chan error {
	if testenv.InVM() {
		t.Skip("it moves megabytes on TCP, and nothing on the device")
	}
	addrs := slices.Repeat([]netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1")}, tie.MaxAddrs)
	for range 40_000 {
		c.Advertise(addrs)
	}
	done := make(chan error, 1)
	go func() { done <- c.CloseWrite() }()
	until(t, "CloseWrite waits", func() bool { return errorOf(c.Write(nil)) != nil })
	return done
}

// Frames on a fast path have no offsets, so a peer that had the will would take them for new.
func TestBytesOfAWillNeverGoOnALaterPath(t *testing.T) {
	r := rigOn(t, card, config(t))
	c, peer := r.start(listening), r.play(dialing)
	check(t, errorOf(c.Write([]byte("last")))) // which waits for the dialer's first frame
	done := stallCloseWrite(t, c)
	peer.send(tie.Frame{Kind: tie.Left})
	r.awaitPath(true, 1)
	if !r.offer(nil) {
		t.Fatal("the listener refused the path")
	}
	peer.send(tie.Frame{Kind: tie.Moved, Epoch: r.epoch})
	r.awaitPath(false, 2)

	sent := map[tie.Kind]string{}
	for _, f := range peer.framesUntil(tie.Moved) {
		if f.Kind != tie.Addresses {
			sent[f.Kind] += string(f.Payload)
		}
	}
	if sent[tie.Will] != "last" || sent[tie.Data] != "last" {
		t.Errorf("the will had %q, and the data before the move %q", sent[tie.Will], sent[tie.Data])
	}
	check(t, <-done)
}

func TestDialerStartsNoMoveWhileCloseWriteWaits(t *testing.T) {
	r := rigOn(t, card, config(t))
	c, peer := r.start(dialing), r.play(listening)
	peer.send(tie.Frame{Kind: tie.Left})
	r.awaitPath(true, 1)
	done := stallCloseWrite(t, c)
	if r.offer(nil) {
		t.Fatal("CloseWrite now waits for the listener's answer")
	}
	go func() { _, _ = io.Copy(io.Discard, peer) }()
	check(t, <-done)
}

// holdWatcher keeps the goroutine that reports input on sockets busy, until the test ends.
func holdWatcher(t *testing.T) {
	read, write, err := os.Pipe()
	check(t, err)
	entered, release := make(chan struct{}, 1), make(chan struct{})
	watch, err := fdwatch.Start(int(read.Fd()), func(bool) {
		entered <- struct{}{}
		<-release
	})
	check(t, err)
	t.Cleanup(func() {
		watch.Stop()
		close(release)
		check(t, errors.Join(read.Close(), write.Close()))
	})
	check(t, errorOf(write.WriteString("x")))
	<-entered
}

func TestCloseWriteEndsAMove(t *testing.T) {
	for name, answered := range map[string]bool{"with the answer that has come": true, "without an answer": false} {
		t.Run(name, func(t *testing.T) {
			r := rigOn(t, card, config(t))
			c, peer := r.start(dialing), r.play(listening)
			peer.send(tie.Frame{Kind: tie.Left})
			r.awaitPath(true, 1)
			r.offer(nil)
			peer.framesUntil(tie.Moved)
			holdWatcher(t)
			if answered {
				peer.send(tie.Frame{Kind: tie.Moved, Epoch: r.epoch})
			}
			check(t, c.CloseWrite())
			if p := c.Paths(); p.Moving || p.OnTCP == answered {
				t.Errorf("%+v", p)
			}
		})
	}
}

// Linux reports room only while a third of the send buffer is free, and takes bytes until none is.
func TestCloseUsesRoomThatTheKernelDoesNotReport(t *testing.T) {
	for name, end := range map[string]func(*engine.Conn) error{"Close": (*engine.Conn).Close, "CloseWrite": (*engine.Conn).CloseWrite} {
		t.Run(name, func(t *testing.T) {
			r := rigOn(t, card, config(t))
			c, peer := r.start(dialing), r.play(listening)
			raw, err := r.sockets[dialing].SyscallConn()
			check(t, err)
			// Unsent bytes stand for those in flight on a network, which loopback does not have.
			check(t, raw.Control(func(fd uintptr) {
				check(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, math.MaxInt32))
			}))
			const buffer = 416 << 10
			check(t, r.sockets[dialing].SetWriteBuffer(buffer/2)) // which Linux doubles
			peer.send(left, tie.Frame{Kind: tie.Data, Window: 16 << 20})
			r.awaitPath(true, 1)
			written := 0
			until(t, "the window has opened, and the socket takes no more", func() bool {
				for n := 1; n > 0; written += n {
					n = c.TryWrite(make([]byte, 8<<10))
				}
				return written > buffer/2
			})
			// These make up for what a delayed acknowledgement frees. The peer never reads them.
			check(t, raw.Control(func(fd uintptr) { check(t, errorOf(unix.Write(int(fd), make([]byte, 48<<10)))) }))
			check(t, end(c))
		})
	}
}

func TestWillOfAPeerThatFallsSilentIsRead(t *testing.T) {
	cfg := config(t)
	cfg.Liveness = 5 * engine.MinLiveness
	r := rigOn(t, card, cfg)
	r.play(dialing).send(tie.Frame{Kind: tie.Will, Flags: fin | closing, Payload: []byte("last")})
	wantToEOF(t, r.start(listening), []byte("last"))
}

// firstWindow is what a played peer says of its window, as its handshake did.
const firstWindow = 128 << 10

func data(offset uint64, payload string) tie.Frame {
	return tie.Frame{Kind: tie.Data, Window: firstWindow, Offset: offset, Payload: []byte(payload)}
}

var left = tie.Frame{Kind: tie.Left}

func TestRepeatsAndUnknownFramesOnTCPAreDropped(t *testing.T) {
	r := rigOn(t, card, config(t))
	c, peer := r.start(listening), r.play(dialing)
	frames := encode(
		tie.Frame{Kind: tie.Will, Payload: []byte("ab")}, tie.Frame{Kind: tie.Will, Offset: 9, Flags: fin}, tie.Frame{Kind: 200, Payload: []byte("?")},
		left, data(0, "a"), data(1, "bcd"), data(0, "abcde"), tie.Frame{Kind: tie.Data, Window: firstWindow, Offset: 5, Flags: fin},
	)
	for piece := range slices.Chunk(frames, 7) {
		check(t, errorOf(peer.Write(piece)))
	}
	wantToEOF(t, c, []byte("abcde"))
}

var hostileOnTCP = map[string][]byte{
	"a frame of 4294967295 bytes":  bytes.Repeat([]byte{0xff}, tie.HeaderSize),
	"without leaving the fast":     encode(data(0, "a")),
	"without leaving the last":     encode(tie.Frame{Kind: tie.Moved, Epoch: 1}),
	"left out bytes":               encode(left, data(1, "b")),
	"took back its window":         encode(left, tie.Frame{Kind: tie.Data, Window: 1}),
	"after the end of its stream":  encode(left, tie.Frame{Kind: tie.Will, Flags: fin}, data(0, "a")),
	"a close that was not sent":    encode(tie.Frame{Kind: tie.Will, Flags: closeAck}, left),
	"more than it can have buffer": bytes.Repeat(encode(tie.Frame{Kind: tie.Will}), 9),
	"more bytes than its window":   encode(left, data(0, strings.Repeat("a", 5000))),
	"floods":                       bytes.Repeat(encode(tie.Frame{Kind: tie.Ping}), 5000),
}

func TestHostilePeerOnTCPCostsOnlyTheConnection(t *testing.T) {
	for cause, input := range hostileOnTCP {
		t.Run(cause, func(t *testing.T) {
			p, narrow, lost := device(t, card), config(t), make(chan error, 1)
			narrow.Stream.Window, narrow.Lost = 4<<10, func(err error) { lost <- err }
			r := newTieRig(t, [2]*faulty.Provider{p, p}, [2]engine.Config{config(t), narrow})
			c, peer := r.start(listening), r.play(dialing)
			_, _ = peer.Write(input) // the reset may come first
			until(t, "the connection ends", func() bool { return len(lost) > 0 })
			if err := <-lost; !errors.Is(err, syscall.ECONNRESET) || !strings.Contains(err.Error(), cause) || c.Unread() > 0 {
				t.Errorf("got %v, and %d bytes", err, c.Unread())
			}
		})
	}
}

func TestPeerThatReadsNoAnswersIsDropped(t *testing.T) {
	if testenv.InVM() {
		t.Skip("it moves megabytes on TCP, and nothing on the device")
	}
	cfg, lost := config(t), make(chan error, 1)
	cfg.Lost = func(err error) { lost <- err }
	r := rigOn(t, card, cfg)
	r.start(listening)
	peer := r.play(dialing)
	peer.send(left)
	pings := bytes.Repeat(encode(tie.Frame{Kind: tie.Ping}), 1000)
	for round := uint64(0); len(lost) == 0; round++ {
		if round == 2000 {
			t.Fatal("it has queued 48 MB of answers")
		}
		_, _ = peer.Write(append(encode(data(round, "a")), pings...)) // a byte now and then makes it no flood
	}
	if err := <-lost; !strings.Contains(err.Error(), "does not read them") {
		t.Error(err)
	}
}

func FuzzTCPFrames(f *testing.F) {
	for _, input := range hostileOnTCP {
		f.Add(input[:min(len(input), 500)], false)
	}
	f.Add(encode(left, data(0, "ab"), tie.Frame{Kind: tie.Moved, Epoch: 1}, tie.Frame{Kind: tie.Will, Offset: 1, Flags: fin | closing, Payload: []byte("bc")}), true)
	f.Add(encode(left, tie.Frame{Kind: tie.Moved, Epoch: 1}, tie.Frame{Kind: tie.Left, Epoch: 1}, data(0, "ab")), false)
	f.Fuzz(func(t *testing.T, input []byte, toDialer bool) {
		side := listening
		if toDialer {
			side = dialing
		}
		r := rigOn(t, card, config(t))
		c, peer := r.start(side), r.play(1-side)
		first := r.newest[side]
		r.offer(nil)
		_, _ = peer.Write(input)
		_ = peer.CloseWrite()
		_, _ = io.Copy(io.Discard, peer) // until the engine has had it all, or enough
		kill(first)
		kill(r.newest[side])
		if got, err := io.ReadAll(c); len(got) > len(input) || err != nil && !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("read %d bytes of %d, and %v", len(got), len(input), err)
		}
		check(t, r.devices[side].Violations())
	})
}
