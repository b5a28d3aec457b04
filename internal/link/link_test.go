package link

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// requests is every handler. The tests poll, and need no other event.
type requests chan verbs.Endpoint

func (r requests) Request(ep verbs.Endpoint, _ verbs.ConnParams) { r <- ep }
func (requests) Dropped(error)                                   {}
func (requests) Failed(error)                                    {}
func (requests) Completions()                                    {}
func (requests) Event(verbs.Event)                               {}

// An end is a link, with the stream that it carries each way.
type end struct {
	*Link
	t          *testing.T
	sent, read uint64
}

var content = func() []byte {
	b := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// connect returns two ends on softqp, where a frame has arrived when Flush returns.
func connect(t *testing.T, profile faulty.Profile, depth int, poolLimit int64) (a, b *end) {
	return connectWith(t, profile, Config{RecvDepth: depth, SendDepth: depth}, poolLimit)
}

func connectWith(t *testing.T, profile faulty.Profile, cfg Config, poolLimit int64) (a, b *end) {
	profile.Costs = nil
	card, incoming := faulty.Wrap(softqp.New(), profile), make(requests, 1)
	t.Cleanup(func() { must(t, card.Violations()) })
	bound, err := card.Bind(netip.MustParseAddrPort("127.0.0.1:0"), false)
	must(t, err)
	defer bound.Close()
	must(t, bound.Listen(incoming))
	create := func(ep verbs.Endpoint, greet func(verbs.ConnParams) error) *end {
		cfg.Pool = testenv.NewPool(t, poolLimit)
		l, err := New(ep, incoming, cfg)
		must(t, err)
		e := &end{Link: l, t: t}
		t.Cleanup(e.stop)
		must(t, greet(verbs.ConnParams{ReadDepth: l.Params().ReadDepth}))
		return e
	}
	ep, err := card.Resolve(t.Context(), netip.AddrPort{}, bound.Addr())
	must(t, err)
	a = create(ep, ep.Connect)
	ep = <-incoming
	b = create(ep, ep.Accept)
	a.Start(b.Params())
	b.Start(a.Params())
	return a, b
}

func plainPair(t *testing.T) (a, b *end) { return connect(t, faulty.Profile{}, DefaultDepth, 32<<20) }

func (e *end) stop() {
	if !e.Stopped() {
		e.Lose(net.ErrClosed)
		must(e.t, e.Stop(new(sync.Mutex)).Destroy())
	}
}

func (e *end) poll() {
	for e.Poll() {
	}
	e.Flush()
}

// write sends one frame of at most size bytes, if it can.
func (e *end) write(size int) int {
	n, _ := e.Send(0, e.sent, [][]byte{stretch(e.sent, size)})
	e.sent += uint64(n)
	e.Flush()
	return n
}

func stretch(offset uint64, size int) []byte { return content[offset%(4<<20):][:size] }

// take consumes one frame, if there is one.
func (e *end) take() bool {
	e.t.Helper()
	f := e.Peek()
	if f == nil {
		return false
	}
	if f.Offset != e.read || !bytes.Equal(f.Payload, stretch(e.read, len(f.Payload))) {
		e.t.Fatalf("at offset %d came a wrong frame of %d bytes, for offset %d", e.read, len(f.Payload), f.Offset)
	}
	e.read += uint64(len(f.Payload))
	e.Drop()
	e.Flush()
	return true
}

func (e *end) takeAll() {
	for e.poll(); e.take(); {
	}
}

func check(t *testing.T, what string, holds func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !holds() {
			return fmt.Errorf("never true: %s", what)
		}
		return nil
	})
}

// warm moves bulk data until all of b's receives are large.
func warm(a, b *end) {
	check(a.t, "frames grow large", func() bool {
		for range DefaultDepth {
			a.write(64 << 10)
			b.takeAll()
			a.poll()
		}
		return b.rx.large.count == len(b.rx.slots) && len(a.tx.spare) > 0
	})
}

func TestRandomTrafficStaysWithinEveryQueue(t *testing.T) {
	for name, profile := range faulty.Devices {
		for _, depth := range []int{MinRecvDepth, 4, 7, MaxDepth} {
			t.Run(fmt.Sprint(name, " at depth ", depth), func(t *testing.T) {
				r := rand.New(rand.NewPCG(uint64(depth), 0))
				a, b := connect(t, profile, depth, 2<<20)
				a.Open()
				b.Open()
				for range 3000 {
					e := []*end{a, b}[r.IntN(2)]
					switch action := r.IntN(100); {
					case action < 35:
						e.write(1 + r.IntN(1<<r.IntN(18)))
					case action < 65:
						e.take()
					case action < 90:
						e.poll()
					case action < 94:
						e.Confirm()
					default:
						e.Trim()
					}
					must(t, e.Err())
				}
				check(t, "all has arrived and is confirmed", func() bool {
					for _, e := range []*end{a, b} {
						e.Confirm()
						e.takeAll()
						must(t, e.Err())
					}
					return a.CaughtUp() && b.CaughtUp() && a.PeerOpen() && b.PeerOpen()
				})
				if a.read != b.sent || b.read != a.sent {
					t.Errorf("of %d and %d bytes, %d and %d arrived", a.sent, b.sent, b.read, a.read)
				}
			})
		}
	}
}

func TestStalledReaderHoldsUpOnlyItsDirection(t *testing.T) {
	a, b := connect(t, faulty.Profile{}, MinRecvDepth, 32<<20)
	a.write(1)
	for range 100 {
		if b.poll(); b.write(100) == 0 {
			t.Fatalf("the stalled end cannot write after %d bytes", b.sent)
		}
		if a.takeAll(); a.CanSend() {
			t.Fatal("a credit came back for a frame that nobody has read")
		}
	}
}

// lastMoment runs a function just before the QP is failed.
type lastMoment struct {
	verbs.Endpoint
	f func()
}

func (e lastMoment) Disconnect() { e.f(); e.Endpoint.Disconnect() }

func TestEveryConfirmedFrameOutlastsTheTeardown(t *testing.T) {
	a, b := plainPair(t)
	a.write(1000)
	b.poll()
	b.ep = lastMoment{b.ep, func() {
		a.write(2000)
		if a.poll(); a.kept.confirmed != 2 {
			t.Error("the device did not confirm the frame")
		}
	}}
	b.stop()
	b.pool.Trim() // which unmaps the receives
	for b.take() {
	}
	if b.read != 3000 {
		t.Errorf("%d of 3000 bytes were kept", b.read)
	}
}

func TestPassOnHasWhatThePeerMayLack(t *testing.T) {
	for _, lost := range []bool{false, true} {
		a, b := plainPair(t)
		a.write(1000)
		b.takeAll()
		b.write(1) // which returns the credit
		a.write(2000)
		a.poll()
		a.ep.(*faulty.Endpoint).Cut()
		a.write(10)
		want := content[3000:3010]
		if lost {
			a.Lose(net.ErrClosed)
			want = content[1000:3010]
		}
		if got := a.PassOn(nil); !bytes.Equal(got, want) {
			t.Errorf("lost is %v: %d bytes, want the last %d", lost, len(got), len(want))
		}
		if a.Lose(net.ErrClosed); len(a.PassOn(nil)) > 0 {
			t.Errorf("lost is %v: bytes were passed on twice", lost)
		}
	}
}

func TestEvictedFramesArePassedOnUnchanged(t *testing.T) {
	a, b := plainPair(t)
	warm(a, b)
	b.write(1) // which returns the credits
	a.poll()
	for _, buf := range a.tx.spare[1:] {
		a.giveBack(&a.tx.large, buf)
	}
	a.tx.spare, a.tx.large.refused = a.tx.spare[:1], true
	var want []byte
	for range 4 {
		want = append(want, stretch(a.sent, 50000)...)
		if n := a.write(50000); n != 50000 {
			t.Fatalf("a frame took %d bytes", n)
		}
		a.poll()
	}
	if a.Lose(net.ErrClosed); a.tx.large.count != 1 || !bytes.Equal(a.PassOn(nil), want) {
		t.Errorf("with %d buffers, other bytes were passed on", a.tx.large.count)
	}
}

func TestOnIWARPOnlyAReadConfirms(t *testing.T) {
	a, _ := connect(t, faulty.Devices["irdma"], DefaultDepth, 32<<20)
	a.write(1000)
	a.poll()
	if frames, size := a.Unconfirmed(); frames != 1 || size != 1000 || a.Counters.Completed != 1 {
		t.Fatalf("after %d completions, %d frames of %d bytes are unconfirmed", a.Counters.Completed, frames, size)
	}
	a.Confirm()
	a.Flush()
	a.poll()
	if frames, size := a.Unconfirmed(); frames+size != 0 {
		t.Errorf("after the READ, %d frames of %d bytes are unconfirmed", frames, size)
	}
}

func TestIdleLinkGivesBackWhatItBorrowed(t *testing.T) {
	// The last frames may be too few to have their credits returned.
	for _, poolLimit := range []int64{1 << 20, 32 << 20} {
		for last := range DefaultDepth / 2 {
			a, b := connect(t, faulty.Profile{}, DefaultDepth, poolLimit)
			reserved := a.RegisteredBytes()
			large := 0
			check(t, "frames grow large", func() bool {
				for i := 0; i < 10*DefaultDepth && large <= last; i++ {
					if a.write(64<<10) > SmallSize {
						large++
					}
					b.takeAll()
					a.poll()
				}
				return large > last
			})
			for round, again := 0, true; again; round++ {
				if round == 100 {
					t.Fatalf("pool of %d, %d large frames: trimming goes on with %d and %d bytes", poolLimit, last+1, a.RegisteredBytes(), b.RegisteredBytes())
				}
				again = a.Trim()
				a.poll()
				again = b.Trim() || again
				b.poll()
			}
			if a.RegisteredBytes() != reserved || b.RegisteredBytes() != reserved {
				t.Errorf("they hold %d and %d bytes, want %d", a.RegisteredBytes(), b.RegisteredBytes(), reserved)
			}
		}
	}
}

func TestMemoryStaysOutAfterAFailedDestroy(t *testing.T) {
	a, _ := plainPair(t)
	a.Lose(net.ErrClosed)
	remains := a.Stop(new(sync.Mutex))
	remains.ep = undestroyable{a.ep}
	if err := remains.Destroy(); err == nil || a.pool.Stats().Buffers == 0 {
		t.Errorf("got %v, with %+v", err, a.pool.Stats())
	}
	remains.ep = a.ep
	must(t, remains.Destroy())
}

type undestroyable struct{ verbs.Endpoint }

func (undestroyable) Destroy() error { return syscall.EBUSY }

// forge sends a message of the test's own making.
func (e *end) forge(message []byte) {
	must(e.t, e.qp.Post(nil, []verbs.SendWR{{Op: verbs.OpSendInline, Buf: message, Signal: true}}))
	for busy := true; busy; {
		_, busy, _ = e.qp.Poll(e.completions[:])
	}
}

func forged(h header, payload string) []byte {
	b := make([]byte, HeaderSize)
	h.put((*[HeaderSize]byte)(b))
	return append(b, payload...)
}

// The peer sends much and reads nothing, so credit frames go out between the frames that are kept.
func TestFramesThatAreNeverCreditedKeepNoLargeBuffers(t *testing.T) {
	a, b := plainPair(t)
	reserved := a.RegisteredBytes()
	check(t, "a frame is large", func() bool {
		b.takeAll()
		a.poll()
		return a.write(64<<10) > SmallSize
	})
	for range 3 {
		a.Confirm()
		a.poll()
		a.poll()
		a.Trim()
	}
	if got := a.RegisteredBytes(); got != reserved {
		t.Errorf("it holds %d bytes, want %d", got, reserved)
	}
	a.Lose(net.ErrClosed)
	if got := a.PassOn(nil); len(got) <= SmallSize || !bytes.Equal(got, stretch(a.sent-uint64(len(got)), len(got))) {
		t.Errorf("%d wrong bytes were passed on", len(got))
	}
}

func TestInlineFramesAreKeptUntilTheyAreCredited(t *testing.T) {
	for _, sendDepth := range []int{2, DefaultDepth} {
		a, b := connectWith(t, faulty.Profile{}, Config{RecvDepth: DefaultDepth, SendDepth: sendDepth}, 32<<20)
		puts := 0
		for a.poll(); a.CanSend(); a.poll() {
			if a.Put(stretch(a.sent, 50), a.sent) {
				a.sent, puts = a.sent+50, puts+1
			} else {
				a.write(50)
			}
			for range 2 * DefaultDepth {
				b.poll()
				b.write(70)
				a.takeAll()
			}
		}
		a.Lose(net.ErrClosed)
		if got := a.PassOn(nil); len(got) != 50*(DefaultDepth-spareReceives) || !bytes.Equal(got, stretch(0, len(got))) || (puts > 0) != (sendDepth > 2) {
			t.Errorf("with %d send slots and %d puts, %d wrong bytes were passed on", sendDepth, puts, len(got))
		}
	}
}

func TestNoFrameCountsAfterAViolation(t *testing.T) {
	const credits = DefaultDepth - spareReceives
	for name, bad := range map[string][]byte{
		"a short frame":        {1, 2, 3},
		"too many credits":     forged(header{credits: credits + 1}, "x"),
		"an idle credit frame": forged(header{flags: flagCredit, credits: credits}, ""),
	} {
		a, b := plainPair(t)
		a.forge(bad)
		a.forge(forged(header{credits: credits}, "honest"))
		if b.poll(); !errors.Is(b.Err(), syscall.ECONNRESET) || b.Peek() != nil {
			t.Errorf("%s: %v, and the frame %v", name, b.Err(), b.Peek())
		}
	}
}

// FuzzFrames has a peer send any messages, each after a byte with its size and what the link does next.
func FuzzFrames(f *testing.F) {
	const depth, credits = 6, 6 - spareReceives
	step := func(action byte, h header, payload string) []byte {
		return append([]byte{action<<6 | byte(HeaderSize+len(payload))}, forged(h, payload)...)
	}
	f.Add(bytes.Repeat(step(0, header{credits: credits}, "data"), depth))
	f.Add(bytes.Repeat(step(1, header{flags: flagMore, credits: credits}, "data"), 4*depth))
	f.Add(append(step(2, header{credits: credits, large: 1<<64 - 1}, ""), step(2, header{flags: flagShrink, credits: credits + 1, large: 1<<64 - 1}, "")...))
	f.Add(append(step(3, header{flags: flagOpen | flagProbe, credits: credits}, "x"), step(1, header{flags: FlagEnd | flagCredit, credits: 2 * credits}, "x")...))
	f.Fuzz(func(t *testing.T, script []byte) {
		peer, e := connect(t, faulty.Profile{}, depth, 2<<20)
		for len(script) > 1 && e.Err() == nil {
			action, size := script[0]>>6, min(max(1, int(script[0]&63)), len(script)-1)
			peer.forge(script[1:][:size])
			script = script[1+size:]
			switch e.poll(); {
			case action == 1 && e.Peek() != nil:
				e.Drop()
			case action == 2:
				e.write(5000)
			case action == 3:
				e.Trim()
				e.Confirm()
			}
			if e.Flush(); e.rx.held.Len() > credits {
				t.Fatalf("it holds %d frames", e.rx.held.Len())
			}
		}
		e.Lose(net.ErrClosed)
		if again := e.PassOn(nil); !bytes.HasSuffix(content[:e.sent], again) {
			t.Fatalf("the %d bytes that it passes on are not its last", len(again))
		}
	})
}
