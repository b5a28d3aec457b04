package link

import (
	"fmt"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// The model runs the real credits and sendSlots at both ends of a link, with every choice of timing
// left open: when a frame is sent, when it is polled, when it is consumed, and when a send completes.
// Frames are consumed in no order, so it also covers the control frames whose receives are posted
// again ahead of those that a stalled reader holds.

const modelDepth = 8

type modelQueue[T any] struct {
	items [modelDepth]T
	n     uint8
}

func (q *modelQueue[T]) push(v T) { q.items[q.n] = v; q.n++ }

func (q *modelQueue[T]) pop() T {
	v := q.items[0]
	copy(q.items[:], append(q.items[1:], *new(T)))
	q.n--
	return v
}

type modelFrame struct {
	count  uint16
	credit bool
}

type modelEnd struct {
	credits credits
	// slots has a depth of zero where the send queue is left out.
	slots sendSlots
	// wire holds the frames that the peer has not polled.
	wire modelQueue[modelFrame]
	// A receive is with the device, holds a frame, or is to be posted with the next frame.
	receives, held, reposts int8
	// completions holds what each signalled send covers, and queued is what the send queue has.
	completions modelQueue[int8]
	queued      int8
}

type modelState [2]modelEnd

type modelAction uint8

const (
	sendFrame modelAction = iota
	sendCredit
	pollFrame
	consume
	complete
	modelActions
)

type modelStep struct {
	to     int32
	end    uint8
	action modelAction
}

type model struct {
	t      *testing.T
	states []modelState
	index  map[modelState]int32
	steps  [][]modelStep
}

func (e *modelEnd) canPost() bool { return e.slots.depth == 0 || e.slots.free > 0 }

func (m *model) send(e, peer *modelEnd, credit bool) {
	e.receives, e.reposts = e.receives+e.reposts, 0
	if peer.receives--; peer.receives < 0 {
		m.t.Fatalf("a frame found no receive: %+v to %+v", *e, *peer)
	}
	e.wire.push(modelFrame{e.credits.send(credit), credit})
	if e.slots.depth == 0 {
		return
	}
	if covers := e.slots.take(false); covers > 0 {
		e.completions.push(int8(covers))
	}
	if e.queued++; int(e.queued) > e.slots.depth {
		m.t.Fatalf("the send queue overran: %+v", *e)
	}
}

// apply reports false if e cannot take that action.
func (m *model) apply(e, peer *modelEnd, action modelAction) bool {
	switch {
	case action == sendFrame && e.canPost() && e.credits.available() > 0:
		m.send(e, peer, false)
	case action == sendCredit && e.canPost() && e.credits.mustReturn():
		m.send(e, peer, true)
	case action == pollFrame && peer.wire.n > 0:
		f := peer.wire.pop()
		if !e.credits.arrived(f.count, f.credit) {
			err := e.credits.violation(f.count, f.credit)
			m.t.Fatalf("an honest frame was refused: %v: %+v from %+v", err, *e, *peer)
		}
		if f.credit {
			e.reposts++
		} else {
			e.held++
		}
	case action == consume && e.held > 0:
		e.held--
		e.reposts++
		e.credits.reposted()
	case action == complete && e.completions.n > 0:
		covers := e.completions.pop()
		e.slots.completed(int(covers))
		e.queued -= covers
	default:
		return false
	}
	return true
}

// intern numbers a state, after moving the counts back to a common origin. That
// origin is just below the point where they wrap.
func (m *model) intern(s modelState) int32 {
	for i := range s {
		e, peer := &s[i], &s[1-i]
		shift := 0xfffe - e.credits.filled
		for _, count := range []*uint16{&e.credits.posted, &e.credits.announced, &e.credits.filled, &peer.credits.granted, &peer.credits.spent} {
			*count += shift
		}
		for j := range e.wire.n {
			e.wire.items[j].count += shift
		}
	}
	n, seen := m.index[s]
	if !seen {
		n = int32(len(m.states))
		m.index[s], m.states = n, append(m.states, s)
	}
	return n
}

func (m *model) explore(start modelState) {
	m.intern(start)
	for n := 0; n < len(m.states); n++ {
		var steps []modelStep
		for i := range uint8(2) {
			for action := range modelActions {
				if s := m.states[n]; m.apply(&s[i], &s[1-i], action) {
					steps = append(steps, modelStep{m.intern(s), i, action})
				}
			}
		}
		m.steps = append(m.steps, steps)
	}
}

// endless reports whether the ends can go on for ever with no frame but credit frames.
func (m *model) endless() bool {
	entries := make([]int, len(m.states))
	for _, steps := range m.steps {
		for _, step := range steps {
			if step.action != sendFrame {
				entries[step.to]++
			}
		}
	}
	var order []int32
	for n, count := range entries {
		if count == 0 {
			order = append(order, int32(n))
		}
	}
	for i := 0; i < len(order); i++ {
		for _, step := range m.steps[order[i]] {
			if step.action != sendFrame {
				if entries[step.to]--; entries[step.to] == 0 {
					order = append(order, step.to)
				}
			}
		}
	}
	return len(order) < len(m.states)
}

// atRest reports whether nothing is left to happen in a state, while end i neither reads nor writes.
func (m *model) atRest(n int, i uint8) bool {
	for _, step := range m.steps[n] {
		if step.action != sendFrame && (step.end != i || step.action != consume) {
			return false
		}
	}
	return true
}

func TestCreditRuleInEveryState(t *testing.T) {
	if testenv.InVM() {
		t.Skip("it uses no device, and the guest is slow")
	}
	for _, c := range []struct{ a, b, send int }{
		{3, 3, 1}, {3, 3, 2}, {3, 3, 4}, {3, 4, 1}, {4, 4, 2}, {4, 4, 3}, {3, 6, 2}, {4, 5, 1}, {5, 5, 2},
		{3, 8, 0}, {4, 7, 0}, {4, 8, 0}, {5, 8, 0}, {6, 6, 0}, {7, 7, 0}, {8, 8, 0},
	} {
		t.Run(fmt.Sprintf("receives %d and %d, sends %d", c.a, c.b, c.send), func(t *testing.T) {
			m := &model{t: t, index: map[modelState]int32{}}
			m.explore(modelState{
				{credits: newCredits(c.a, c.b), slots: newSendSlots(c.send), receives: int8(c.a)},
				{credits: newCredits(c.b, c.a), slots: newSendSlots(c.send), receives: int8(c.b)},
			})
			t.Logf("%d states", len(m.states))
			if m.endless() {
				t.Error("credit frames can go on for ever with nothing written")
			}
			for n, s := range m.states {
				for i := range uint8(2) {
					if e := &s[i]; m.atRest(n, i) && (e.credits.available() == 0 || !e.canPost() || !e.credits.caughtUp()) {
						t.Fatalf("end %d cannot write, although its peer has read all: %+v", i, s)
					}
				}
			}
		})
	}
}

func TestCreditsRefuseCheating(t *testing.T) {
	// Each case starts with four credits each way, of which this end has spent three.
	for name, frames := range map[string][]modelFrame{
		"a credit beyond the depth":       {{8, false}},
		"a credit taken back":             {{6, false}, {5, false}},
		"a credit frame that is not due":  {{6, true}, {7, true}},
		"a frame for a receive not known": {{4, false}, {4, false}, {4, false}, {4, false}, {4, false}},
	} {
		c := newCredits(6, 6)
		c.spent = 3
		for i, f := range frames {
			if ok := c.arrived(f.count, f.credit); ok == (i == len(frames)-1) {
				t.Errorf("%s: frame %d gave %v", name, i, ok)
			}
			c.reposted()
		}
	}
}
