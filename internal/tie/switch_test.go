package tie

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

// The model runs two real Switches as the engine does, with every choice of timing left open:
// when a byte is sent, arrives and is credited, when a will is left, when either end loses
// its path, and which ends a new one reaches. An end hears of the other's loss only by its
// Left, so a fast path loses whatever was still on it.
//
// Each byte of a stream is its own offset. The end of the stream counts as one more byte.

const maxEpoch = 3

// A bug is a wrong way to use the rules, which the model must find out.
type bug string

const (
	replaysFromSent    bug = "replays from the sent offset"
	keepsRepeats       bug = "takes repeats for news"
	startsEarly        bug = "starts a path before the peer's Moved"
	ignoresLeft        bug = "ignores a Left"
	ignoresEpochOfMove bug = "takes an old Moved for the present path's"
	mumOnUnknownPath   bug = "does not answer a move to a path that it lacks"
	holdsWilledBytes   bug = "leaves the bytes of a will to the next path"
)

type scenario struct {
	sizes  [2]uint8
	epochs uint8
	bug    bug
}

type modelEnd struct {
	paths Switch
	// The bytes from credited to sent are kept.
	credited, sent, arrived uint8
	// offer is the epoch of a path that waits, or zero.
	offer uint8
	// willed says that it has left a will on this path, and will is the peer's.
	willed bool
	will   string
	// tcp holds frames for this end, of four bytes each, and fast the bytes on each path.
	tcp  string
	fast [maxEpoch + 1]string
}

// A world has the dialer first. tried is the last epoch, and probed says that the dialer may yet get that path.
type world struct {
	ends   [2]modelEnd
	tried  uint8
	probed bool
}

func (w *world) sendTCP(from int, kind Kind, offset, end uint8) {
	w.ends[1-from].tcp += string([]byte{byte(kind), byte(w.ends[from].paths.Epoch()), offset, end})
}

func (e *modelEnd) take(bytes []byte) error {
	for _, b := range bytes {
		if b != e.arrived {
			return fmt.Errorf("byte %d came in place of byte %d", b, e.arrived)
		}
		e.arrived++
	}
	return nil
}

func (s scenario) takeFrame(e *modelEnd, frame string) (joins bool, err error) {
	payload := []byte{0, 1, 2, 3}[frame[2]:frame[3]]
	news, joins := News(uint64(frame[2]), payload, uint64(e.arrived))
	if s.bug == keepsRepeats {
		news = payload
	}
	return joins, e.take(news)
}

func (s scenario) executeWill(e *modelEnd) (err error) {
	if e.will != "" {
		_, err = s.takeFrame(e, e.will)
	}
	e.will = ""
	return err
}

func (s scenario) step(w *world, side int, step Step) (err error) {
	e := &w.ends[side]
	if step.Send != 0 {
		w.sendTCP(side, step.Send, 0, 0)
	}
	if step.Stop {
		if s.bug == replaysFromSent {
			e.credited = e.sent
		}
		if e.willed && s.bug != holdsWilledBytes {
			e.sent = s.sizes[side]
		}
		w.sendTCP(side, Data, e.credited, e.sent)
		e.credited, e.willed, e.fast[e.paths.Epoch()] = e.sent, false, ""
		err = s.executeWill(e)
	}
	if step.Start && uint32(e.offer) != e.paths.Epoch() {
		return fmt.Errorf("it starts path %d, and has path %d", e.paths.Epoch(), e.offer)
	}
	if step.Drop || step.Start {
		e.offer = 0
	}
	return err
}

func (s scenario) offer(w *world, side int) error {
	e := &w.ends[side]
	step, ok := e.paths.Offer(uint32(w.tried))
	if !ok {
		return nil
	}
	e.offer, step.Drop = w.tried, false
	if s.bug == startsEarly && e.paths.Dialer {
		e.paths.state, step.Start = Fast, true
	}
	return s.step(w, side, step)
}

func (s scenario) readTCP(w *world, side int) error {
	e := &w.ends[side]
	frame, fast := e.tcp[:4], e.paths.State() == Fast
	kind, epoch := Kind(frame[0]), uint32(frame[1])
	e.tcp = e.tcp[4:]
	if kind == Moved && e.paths.Dialer && s.bug == ignoresEpochOfMove {
		epoch = e.paths.Epoch()
	}
	switch {
	case kind == Data && fast:
		return errors.New("an honest frame was refused: bytes came on TCP beside a fast path")
	case kind == Data:
		joins, err := s.takeFrame(e, frame)
		if !joins {
			return errors.New("an honest frame was refused: bytes are missing")
		}
		return err
	case kind == Will && fast:
		e.will = frame
	case kind == Will:
		_, err := s.takeFrame(e, frame)
		return err
	case kind == Left && s.bug != ignoresLeft:
		return s.step(w, side, e.paths.Left(epoch))
	case kind == Moved:
		step, err := e.paths.Moved(epoch)
		if err != nil {
			return fmt.Errorf("an honest frame was refused: %w", err)
		}
		if s.bug == mumOnUnknownPath && step.Send == Left {
			step.Send = 0
		}
		return s.step(w, side, step)
	}
	return nil
}

// A move changes a world. One that is due is bound to happen, and the others only may.
type move struct {
	name     string
	due      bool
	possible func(s scenario, w *world, e, peer *modelEnd, side int) bool
	make     func(s scenario, w *world, e, peer *modelEnd, side int) error
}

func (e *modelEnd) on(epoch uint32) bool { return e.paths.State() == Fast && e.paths.Epoch() == epoch }

var moves = []move{
	{"sends", true, func(s scenario, _ *world, e, _ *modelEnd, side int) bool {
		return e.sent < s.sizes[side] && e.paths.State() != Moving
	}, func(_ scenario, w *world, e, peer *modelEnd, side int) error {
		epoch := e.paths.Epoch()
		switch {
		case e.paths.State() == Slow:
			w.sendTCP(side, Data, e.sent, e.sent+1)
			e.credited++
		case peer.on(epoch) || uint32(peer.offer) == epoch && epoch > 0:
			peer.fast[epoch] += string([]byte{e.sent})
		}
		e.sent++
		return nil
	}},
	{"polls", true, func(_ scenario, _ *world, e, _ *modelEnd, _ int) bool {
		return e.paths.State() == Fast && e.fast[e.paths.Epoch()] != ""
	}, func(_ scenario, _ *world, e, _ *modelEnd, _ int) error {
		queue := &e.fast[e.paths.Epoch()]
		first := (*queue)[0]
		*queue = (*queue)[1:]
		return e.take([]byte{first})
	}},
	{"reads TCP", true, func(_ scenario, _ *world, e, _ *modelEnd, _ int) bool {
		return e.tcp != ""
	}, func(s scenario, w *world, _, _ *modelEnd, side int) error { return s.readTCP(w, side) }},
	{"gets a credit", false, func(_ scenario, _ *world, e, peer *modelEnd, _ int) bool {
		return e.paths.State() == Fast && e.credited < min(e.sent, peer.arrived)
	}, func(_ scenario, _ *world, e, _ *modelEnd, _ int) error {
		e.credited++
		return nil
	}},
	{"leaves a will", false, func(s scenario, _ *world, e, _ *modelEnd, side int) bool {
		return e.paths.State() == Fast && !e.willed && e.sent < s.sizes[side]
	}, func(s scenario, w *world, e, _ *modelEnd, side int) error {
		w.sendTCP(side, Will, e.sent, s.sizes[side])
		e.willed = true
		return nil
	}},
	{"loses its path", false, func(_ scenario, _ *world, e, _ *modelEnd, _ int) bool {
		return e.paths.State() != Slow
	}, func(s scenario, w *world, e, _ *modelEnd, side int) error { return s.step(w, side, e.paths.Lost()) }},
	// A dialer tries only after a loss. A path that the dialer alone gets is one that the listener dropped.
	{"is the first to get a new path", false, func(s scenario, w *world, _, _ *modelEnd, _ int) bool {
		return w.tried < s.epochs && w.ends[0].paths.State() != Fast
	}, func(s scenario, w *world, _, _ *modelEnd, side int) error {
		w.tried, w.probed = w.tried+1, side == 1
		return s.offer(w, side)
	}},
	{"gets the path that the listener has", false, func(_ scenario, w *world, _, _ *modelEnd, side int) bool {
		return side == 0 && w.probed
	}, func(s scenario, w *world, _, _ *modelEnd, side int) error {
		w.probed = false
		return s.offer(w, side)
	}},
}

// settled judges a world in which nothing more is due.
func (s scenario) settled(w *world) error {
	dialer, listener := &w.ends[0], &w.ends[1]
	switch state := dialer.paths.State(); {
	case dialer.arrived != s.sizes[1] || listener.arrived != s.sizes[0] || state == Moving:
		return errors.New("a deadlock")
	case state != listener.paths.State() || dialer.paths.Epoch() != listener.paths.Epoch():
		return errors.New("the ends disagree")
	}
	return nil
}

// explore visits all that can follow w. done is false for the worlds on the way to it.
func (s scenario) explore(w world, done map[world]bool) error {
	if finished, seen := done[w]; seen {
		if !finished {
			return errors.New("the ends go round in a circle")
		}
		return nil
	}
	done[w] = false
	busy := false
	for side, who := range []string{"dialer", "listener"} {
		for _, m := range moves {
			next := w
			e, peer := &next.ends[side], &next.ends[1-side]
			if !m.possible(s, &next, e, peer, side) {
				continue
			}
			busy = busy || m.due
			err := m.make(s, &next, e, peer, side)
			if err == nil {
				err = s.explore(next, done)
			}
			if err != nil {
				return fmt.Errorf("the %s %s; %w", who, m.name, err)
			}
		}
	}
	done[w] = true
	if busy {
		return nil
	}
	return s.settled(&w)
}

func (s scenario) run() (states int, err error) {
	var w world
	w.ends[0].paths.Dialer = true
	done := map[world]bool{}
	err = s.explore(w, done)
	return len(done), err
}

func TestEveryOrderOfASwitch(t *testing.T) {
	for _, s := range []scenario{
		{sizes: [2]uint8{0, 0}, epochs: 3},
		{sizes: [2]uint8{2, 0}, epochs: 2},
		{sizes: [2]uint8{0, 2}, epochs: 2},
		{sizes: [2]uint8{1, 1}, epochs: 2},
		{sizes: [2]uint8{2, 2}, epochs: 1},
	} {
		states, err := s.run()
		if err != nil {
			t.Errorf("%+v: %v", s, err)
		}
		t.Logf("%+v: %d states", s, states)
	}
}

func TestModelFindsBugs(t *testing.T) {
	for planted, want := range map[bug]string{
		replaysFromSent:    "bytes are missing",
		keepsRepeats:       "came in place of",
		startsEarly:        "beside a fast path",
		ignoresLeft:        "beside a fast path",
		ignoresEpochOfMove: "beside a fast path",
		mumOnUnknownPath:   "a deadlock",
		holdsWilledBytes:   "came in place of",
	} {
		if _, err := (scenario{[2]uint8{1, 1}, 2, planted}).run(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("an end that %s: got %v, want %q", planted, err, want)
		}
	}
}
