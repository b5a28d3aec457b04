package stream

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/wire"
)

func (e *end) say(text string) {
	e.t.Helper()
	_, err := io.WriteString(e, text)
	must(e.t, err)
}

func (e *end) hear(want string) {
	e.t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(e, got); string(got) != want {
		e.t.Fatalf("read %q, %v; want %q", got[:n], err, want)
	}
}

func TestPlainClientSeesNoAddedByte(t *testing.T) {
	t.Parallel()
	// The last must wait for the rest of what could be a greeting.
	for _, first := range []string{"GET /", "SLUICE", "SL"} {
		a, b := plainPair(t, poller.Never)
		b.ExpectGreeting()
		b.say("banner")
		a.say(first)
		b.hear(first)
		b.say("answer")
		must(t, b.Close())
		if got, err := io.ReadAll(a.sock.TCP); string(got) != "banneranswer" || err != nil {
			t.Errorf("after %q the client read %q, %v", first, got, err)
		}
	}
}

func TestMarkBehindBytesThatCouldStartAGreeting(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	b.ExpectGreeting()
	a.say("SL")
	introduce(a, b)
	must(t, b.AwaitMark(t.Context(), func() error { a.SendMark(); return nil }))
	a.say("OW")
	b.hear("SLOW")
}

func TestServerSpeaksBeforeTheGreeting(t *testing.T) {
	marker := secret.Marker()
	// The dialer holds back bytes that look like the marker's start, until something follows.
	for _, banner := range []string{"220 ready", "220 " + string(marker[:1]), string(marker[:15])} {
		a, b := plainPair(t, poller.Never)
		b.ExpectGreeting()
		b.WatchForDialer()
		b.say(banner)
		must(t, a.Greet(wire.Greeting{Secret: secret}))
		a.hear(banner)
		b.say("more")
		a.hear("more")
	}
}

func TestGreetingThatComesInPieces(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	b.ExpectGreeting()
	for _, c := range append(wire.Greeting{Secret: secret}.Append(nil), data(0, "x")...) {
		if n, err := b.TryRead(make([]byte, 1)); n != 0 || err != nil {
			t.Fatalf("read %d bytes, %v", n, err)
		}
		a.say(string([]byte{c}))
	}
	b.hear("x")
	if got, greeted, _ := b.Secret(); got != secret || !greeted {
		t.Errorf("the secret is %x", got)
	}
}

func TestRefusedGreetingIsExplainedToBothEnds(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	b.refusal = wire.ErrOtherKind
	b.ExpectGreeting()
	must(t, a.Greet(wire.Greeting{Secret: secret}))
	for _, e := range []*end{b, a} {
		if err := e.readUpTo(1); !errors.Is(err, wire.ErrOtherKind) {
			t.Errorf("Read gave %v", err)
		}
	}
}

func TestAskAndOfferPassBytesThatNobodyReads(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	greet(a, b)
	b.WatchForDialer()
	a.send(10000)
	b.send(10000)
	a.Ask()
	eventually(t, "the listener has been asked", func() bool { return b.asks.Load() == 1 })
	b.Offer(&wire.Offer{Port: 7})
	b.Answer(t.Context())
	must(t, a.Await(t.Context(), func() bool { return a.offer.Load() != nil }))
	if a.offer.Load().Port != 7 {
		t.Errorf("the offer is %+v", a.offer.Load())
	}
	a.expect(10000)
	b.expect(10000)
}

func TestOnlyTheFirstSecretCountsAndPinKeepsAnyOut(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	if !a.Pin() || !errors.Is(a.Introduce(secret), ErrPinned) {
		t.Error("a pinned connection was introduced")
	}
	must(t, errors.Join(b.Introduce(secret), b.Introduce(secret)))
	if b.Introduce(wire.Secret{9}) == nil || b.Pin() {
		t.Error("another secret was taken, or the connection was pinned too late")
	}
}

func TestOnlyABusyConnectionAsksForAPath(t *testing.T) {
	a, _ := plainPair(t, poller.Never)
	for range busyCalls - 1 {
		a.send(1)
	}
	a.out.traffic.since -= busyTime
	if a.send(1); a.busy.Load() != 0 {
		t.Error("slow calls count as busy")
	}
	eventually(t, "quick calls count as busy", func() bool {
		for range busyCalls {
			a.send(1)
		}
		return a.busy.Load() > 0
	})
}

func record(kind wire.Kind, offset uint64, payload string) []byte {
	return append(wire.Header{Kind: kind, Size: len(payload), Offset: offset}.Append(nil), payload...)
}

func data(offset uint64, payload string) []byte { return record(wire.Data, offset, payload) }

// feed returns all that a listener reads when its dialer sends input and ends, and why that stops.
// A path that has ended holds the content's first bytes, as many as onPath says, unless that is negative.
func feed(t *testing.T, input []byte, onPath int) ([]byte, error) {
	e, tap := tapped(t)
	defer unix.Close(tap)
	defer e.Abort()
	e.ExpectGreeting()
	must(t, e.SetReadDeadline(patient()))
	if onPath >= 0 {
		l := &lane{endAt: -1, arrived: onPath, readerFailed: true}
		for offset := range onPath {
			l.offsets = append(l.offsets, uint64(offset))
		}
		must(t, e.Install(&laneEnd{lane: l, reads: true}, false))
	}
	_, err := unix.Write(tap, append(wire.Greeting{}.Append(nil), input...))
	must(t, errors.Join(err, unix.Shutdown(tap, unix.SHUT_WR)))
	return io.ReadAll(e)
}

func TestRecords(t *testing.T) {
	first, moved := string(stretch(0, 4)), record(wire.Moved, 0, "")
	for name, c := range map[string]struct {
		input  []byte
		onPath int
		want   string
		reset  bool
	}{
		"a Write that was cut short": {data(0, "abcd")[:wire.HeaderSize+2], -1, "ab", false},
		"bytes that came twice":      {slices.Concat(moved, record(wire.Replay, 2, first[2:]+"ef")), 4, first + "ef", false},
		"a replay that is cut short": {slices.Concat(moved, record(wire.Replay, 2, first[2:]+"ef")[:wire.HeaderSize+3]), 4, first + "e", true},
		"one that was not needed":    {slices.Concat(moved, record(wire.Replay, 1, first[1:])[:wire.HeaderSize+1]), 4, first, false},
		"no last word":               {moved, 4, first, true},
		"a gap behind the path":      {slices.Concat(moved, data(5, "x")), 4, first, true},
		"a gap":                      {slices.Concat(data(0, "a"), data(2, "c")), -1, "a", true},
		"a step back":                {slices.Concat(data(0, "ab"), data(1, "b")), -1, "ab", true},
		"a move to no path":          {slices.Concat(moved, data(0, "a")), -1, "", true},
		"a move from elsewhere":      {slices.Concat(record(wire.Moved, 1, ""), data(4, "")), 4, "", true},
		"two moves":                  {slices.Concat(moved, moved, data(4, "")), 4, "", true},
		"an unknown kind":            {record(0xff, 0, ""), -1, "", true},
		"a short offer":              {record(wire.Offered, 0, "x"), -1, "", true},
	} {
		if got, err := feed(t, c.input, c.onPath); string(got) != c.want || errors.Is(err, syscall.ECONNRESET) != c.reset || !c.reset && err != nil {
			t.Errorf("%s: read %q, %v", name, got, err)
		}
	}
}

func FuzzRecords(f *testing.F) {
	f.Add(slices.Concat(data(0, "ab"), record(wire.Beat, 0, ""), record(wire.Ask, 0, ""), data(2, "")), int8(-1))
	f.Add(slices.Concat(record(wire.Moved, 0, ""), record(wire.Replay, 2, "cdef"), record(wire.Moved, 6, ""), data(8, "x")), int8(8))
	f.Add(record(wire.Offered, 0, string(wire.Offer{}.Append(nil))), int8(0))
	f.Fuzz(func(t *testing.T, input []byte, onPath int8) {
		input = input[:min(len(input), 32<<10)]
		got, err := feed(t, input, int(onPath))
		if errors.Is(err, os.ErrDeadlineExceeded) || err != nil && !errors.Is(err, syscall.ECONNRESET) || len(got) > len(input)+max(0, int(onPath)) {
			t.Fatalf("read %d bytes, and then %v", len(got), err)
		}
	})
}

// FuzzMarker has the marker found wherever reads split the bytes before it.
func FuzzMarker(f *testing.F) {
	marker := secret.Marker()
	f.Add(slices.Concat(marker[:3], []byte("x"), marker[:15]), uint8(4))
	f.Fuzz(func(t *testing.T, raw []byte, step uint8) {
		all := slices.Concat(raw, marker[:])
		passed, found := 0, false
		for have := 0; !found; {
			if have == len(all) {
				t.Fatal("it was not found")
			}
			have = min(len(all), have+1+int(step))
			var n int
			n, found = beforeMarker(all[passed:have], marker)
			if passed += n; !found && have-passed >= len(marker) {
				t.Fatalf("%d bytes are held back", have-passed)
			}
		}
		if want := bytes.Index(all, marker[:]); passed != want {
			t.Fatalf("it was found at %d, want %d", passed, want)
		}
	})
}
