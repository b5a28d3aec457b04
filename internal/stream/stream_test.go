package stream

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/link"
)

const peerWindow = 1 << 20

func newStream(cfg Config) *Stream {
	if cfg.Budget == nil {
		cfg.Budget = NewBudget(1 << 30)
	}
	s := New(cfg, peerWindow)
	return &s
}

func arrive(t *testing.T, s *Stream, flags link.Flags, size int) {
	t.Helper()
	if err := s.Arrived(flags, peerWindow, size); err != nil {
		t.Fatal(err)
	}
}

// grant sends the frame that is owed, if any, and returns how much the peer may then send.
func grant(s *Stream) int {
	if s.OwesFrame() {
		s.HeaderSent(s.Header())
	}
	return int(s.in.limit - s.in.arrived)
}

// flood fills the window for as long as it opens, with nobody reading.
func flood(t *testing.T, s *Stream) {
	for room := grant(s); room > 0; room = grant(s) {
		arrive(t, s, 0, room)
		s.CopyOut(make([]byte, room))
	}
}

func TestStalledReadersLeaveEachStreamItsShare(t *testing.T) {
	const limit = 8 << 20
	cfg := Config{Window: 4 << 20, Budget: NewBudget(limit)}
	var streams []*Stream
	for n := 1; n <= 200; n++ {
		s := newStream(cfg)
		flood(t, s)
		streams = append(streams, s)
		share := min(cfg.Window, max(firstWindow, limit/n))
		if held := s.Unread(); held > share || held < share/2 {
			t.Fatalf("stream %d holds %d bytes, and its share is %d", n, held, share)
		}
	}
	last := streams[len(streams)-1]
	for _, s := range streams[:len(streams)-1] {
		s.Discard()
	}
	flood(t, last)
	if got, holders := last.Unread(), cfg.Budget.holders.Load(); got < cfg.Window*3/4 || holders != 1 {
		t.Errorf("with the budget free again, a stream holds %d bytes, and %d count as holders", got, holders)
	}
}

func TestAUnitAlwaysComesToFit(t *testing.T) {
	const unit = 300 << 10
	s := newStream(Config{Window: MinWindow, Unit: unit, Budget: NewBudget(0)})
	newStream(Config{Budget: s.in.heap.budget}).CopyOut(make([]byte, 1)) // memory is short
	for size := 1; size <= unit; size += 997 {
		if room := grant(s); room < unit {
			t.Fatalf("with nothing unread, the peer may send %d bytes", room)
		}
		arrive(t, s, 0, size)
		s.Consume(size)
	}
}

func TestCloseStates(t *testing.T) {
	const closing = flagFin | flagClose
	for name, c := range map[string]struct {
		frames      []link.Flags
		read, write error
	}{
		"open":                     {nil, nil, nil},
		"finished":                 {[]link.Flags{flagFin}, io.EOF, nil},
		"closed":                   {[]link.Flags{closing}, io.EOF, syscall.EPIPE},
		"closed with unread bytes": {[]link.Flags{closing | flagUnread}, syscall.ECONNRESET, syscall.ECONNRESET},
		"finished, and then that":  {[]link.Flags{flagFin, closing | flagUnread}, io.EOF, syscall.ECONNRESET},
		"closed, and finished too": {[]link.Flags{closing, flagFin}, io.EOF, syscall.EPIPE},
	} {
		s := newStream(Config{Window: MinWindow})
		for _, flags := range c.frames {
			arrive(t, s, flags, 0)
		}
		if !errors.Is(s.InputEnd(), c.read) || !errors.Is(s.OutputEnd(), c.write) || s.Writable() != (c.write == nil) {
			t.Errorf("%s: reads end with %v, and writes with %v", name, s.InputEnd(), s.OutputEnd())
		}
		if flags := s.Header().Flags; (flags == flagCloseAck) != s.PeerClosed() {
			t.Errorf("%s: the next frame has flags %#x", name, flags)
		}
	}
}

func TestCloseFollowsTheBufferedBytes(t *testing.T) {
	s := newStream(Config{Window: MinWindow})
	arrive(t, s, 0, 1)
	if !s.Buffer(nil, []byte("last")) || !s.Close(true) {
		t.Fatal("the write or the close was refused")
	}
	if flags := s.Header().Flags; flags != 0 || s.OwesFrame() {
		t.Errorf("flags %#x overtake the bytes", flags)
	}
	s.SentBuffered(4)
	if flags := s.Header().Last; flags != flagFin|flagClose|flagUnread {
		t.Errorf("the close has flags %#x", flags)
	}
	if err := s.Arrived(flagCloseAck, peerWindow, 0); !errors.Is(err, net.ErrClosed) {
		t.Errorf("the answer gave %v", err)
	}
}

func TestLivenessSteps(t *testing.T) {
	s := newStream(Config{Window: MinWindow})
	s.RestartLiveness()
	// The peer pauses for half the timeout, answers, and then falls silent for good.
	signs := []uint64{0, 0, 0, 0, 1, 1, 1, 1, 1, 1}
	for step, n := range signs {
		alive := s.Step(n)
		flags := s.Header().Flags
		s.HeaderSent(s.Header())
		if alive != (step < len(signs)-1) || (flags == flagPing) != (step == 2 || step == 6) {
			t.Errorf("step %d: alive is %t, and the flags %#x", step, alive, flags)
		}
	}
}

func TestFloodOfEmptyFrames(t *testing.T) {
	for name, c := range map[string]struct {
		gap       time.Duration
		dataEvery int
		flood     bool
	}{
		"fast":           {100 * time.Microsecond, 1 << 30, true},
		"slow":           {time.Millisecond, 1 << 30, false},
		"fast with data": {100 * time.Microsecond, 1000, false},
	} {
		s := newStream(Config{Window: MinWindow})
		var err error
		for i := 1; i < 3*maxEmptyRate && err == nil; i++ {
			if i%c.dataEvery == 0 {
				arrive(t, s, 0, 1)
			}
			err = s.EmptyArrived(time.Duration(i) * c.gap)
		}
		if (err != nil) != c.flood {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
