package desk

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/ring"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// nobody stands for the users that have no mapping, as in a user namespace.
const nobody = 1<<31 - 2

func TestMain(m *testing.M) {
	unmapped = func() int { return nobody }
	testenv.Main(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ownPort returns one that no other process has a desk for, since the test listens on it.
func ownPort(t *testing.T) uint16 {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return uint16(l.Addr().(*net.TCPAddr).Port)
}

func open(t *testing.T, port uint16, serve func(*Call, Request)) *Desk {
	d, err := Open(wire.Listener, port, serve)
	must(t, err)
	t.Cleanup(d.Close)
	return d
}

// call runs f on a call to the port's first desk.
func call(t *testing.T, port uint16, f func(*Call)) {
	t.Helper()
	c, err := Dial(wire.Listener, port, 0, 0)
	must(t, err)
	defer c.Close()
	f(c)
}

func echo(c *Call, r Request) { c.Reply(Answer{Refusal: uint8(r.Verb), Proof: r.Proof}) }

func TestCallBecomesARing(t *testing.T) {
	port, rings := ownPort(t), make(chan path.Path, 1)
	open(t, port, func(c *Call, r Request) {
		p, err := c.Ring(false)
		if r != sample || c.UID != os.Getuid() || err != nil {
			t.Errorf("user %d asked %+v: %v", c.UID, r, err)
		}
		rings <- p
		echo(c, r)
	})
	var near path.Path
	call(t, port, func(c *Call) {
		answer, err := c.Ask(t.Context(), sample)
		if answer != (Answer{uint8(Join), sample.Proof}) || err != nil {
			t.Fatalf("got %+v, %v", answer, err)
		}
		near, err = c.Ring(true)
		must(t, err)
	})
	far, b := <-rings, make([]byte, 10)
	near.Write([][]byte{[]byte("hello")}, 0)
	if n, err := far.Read(b, 0); string(b[:n]) != "hello" || errors.Join(err, near.Err(), far.Err()) != nil {
		t.Errorf("after the call's end, read %q, %v", b[:n], err)
	}
	for _, p := range []path.Path{near, far} {
		p.StopWriting()
		p.StopReading()
	}
}

func TestCallsReachEachDeskBehindAFreeSlot(t *testing.T) {
	port := ownPort(t)
	var desks []*Desk
	for range Slots {
		desks = append(desks, open(t, port, echo))
	}
	if _, err := Open(wire.Listener, port, echo); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("one desk too many: %v", err)
	}
	for _, d := range desks {
		if d.Slot != 2 && d.Slot != Slots-1 {
			d.Close()
		}
	}
	var reached []int
	for c, err := Dial(wire.Listener, port, 0, Slots-1); err == nil; c, err = Dial(wire.Listener, port, c.Slot+1, Slots-1) {
		reached = append(reached, c.Slot)
		c.Close()
	}
	if d := open(t, port, echo); !slices.Equal(reached, []int{2, Slots - 1}) || d.Slot != 0 {
		t.Errorf("calls reached %v, and a new desk got slot %d", reached, d.Slot)
	}
}

func TestAskEndsWithItsContextOrWithTheCall(t *testing.T) {
	port := ownPort(t)
	ctx, cancel := context.WithCancel(t.Context())
	open(t, port, func(_ *Call, r Request) {
		if r.Verb == Nudge {
			cancel()
			<-t.Context().Done()
		}
	})
	for i, want := range []error{syscall.ECONNREFUSED, syscall.ETIMEDOUT} {
		call(t, port, func(c *Call) {
			if _, err := c.Ask(ctx, Request{Verb: []Verb{Find, Nudge}[i]}); !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		})
	}
}

func TestBadRequestsAreDroppedWithTheirDescriptors(t *testing.T) {
	testenv.CheckLeaks(t)
	port := ownPort(t)
	open(t, port, func(c *Call, r Request) {
		if _, err := c.Ring(false); r != sample || err == nil {
			t.Errorf("%+v was served, and gave a ring or %v", r, err)
		}
	})
	segment, err := ring.NewSegment()
	must(t, err)
	defer unix.Close(segment)
	file, err := os.Open(t.TempDir())
	must(t, err)
	defer file.Close()
	for _, bad := range []struct{ message, rights []byte }{
		{sample.encode()[:requestSize-1], unix.UnixRights(segment)},
		{sample.encode(), nil},
		{sample.encode(), unix.UnixRights(int(file.Fd()), segment, segment)},
	} {
		call(t, port, func(c *Call) {
			must(t, c.send(bad.message, bad.rights))
			if err := c.receive(make([]byte, answerSize)); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("the caller got %v", err)
			}
		})
	}
}

func TestSilentCallersAreDropped(t *testing.T) {
	t.Parallel()
	port := ownPort(t)
	open(t, port, echo)
	for range maxCalls {
		silent, err := net.Dial("unix", name(wire.Listener, port, 0).Name)
		must(t, err)
		defer silent.Close()
	}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	call(t, port, func(c *Call) {
		_, err := c.Ask(ctx, sample)
		must(t, err)
	})
}

func TestUserWithoutAMappingIsNobody(t *testing.T) {
	if Mapped(nobody) != -1 || Mapped(1000) != 1000 {
		t.Errorf("got %d and %d", Mapped(nobody), Mapped(1000))
	}
}
