package link

import (
	"fmt"
	"testing"
)

// The model runs the real credits and sendSlots at both ends of a connection,
// with every choice of timing left open: when the application writes, when a
// frame is polled, when its receive is posted again, and when a send completes.

const modelDepth = 8

type modelQueue struct {
	items [modelDepth]uint16
	n     int
}

func (q *modelQueue) push(v uint16) { q.items[q.n] = v; q.n++ }

func (q *modelQueue) pop() uint16 {
	v := q.items[0]
	copy(q.items[:], q.items[1:])
	q.n--
	return v
}

type modelEnd struct {
	credits credits
	slots   sendSlots
	// wants says that a frame of the user's is waiting to go.
	wants bool
	// wire holds the credit counts of frames that the peer has not polled.
	wire modelQueue
	held int
	// completions holds what each signalled send covers.
	completions modelQueue
	// queued is what the device has in its send queue.
	queued int
}

type modelState [2]modelEnd

type modelStep struct {
	to       int
	newWrite bool
	sentData [2]bool
}

type model struct {
	t         *testing.T
	sendDepth int
	states    []modelState
	index     map[modelState]int
	steps     [][]modelStep
}

// pump sends as QP.Pump does: the user's frame first, then one for credits.
func (m *model) pump(s *modelState, i int) (sentData bool) {
	e, peer := &s[i], &s[1-i]
	for (e.wants || e.credits.mustReturn()) && e.credits.canSend() && e.slots.free > 0 {
		sentData, e.wants = sentData || e.wants, false
		e.wire.push(e.credits.spend())
		if covers := e.slots.take(false); covers > 0 {
			e.completions.push(uint16(covers))
		}
		if e.queued++; e.queued > m.sendDepth {
			m.t.Fatalf("the send queue overran: %+v", *s)
		}
		if e.wire.n > int(peer.credits.posted-peer.credits.filled) {
			m.t.Fatalf("a frame found no receive: %+v", *s)
		}
	}
	return sentData
}

// intern numbers a state, after moving the counts back to a common origin. That
// origin is just below the point where they wrap.
func (m *model) intern(s modelState) int {
	for i := range s {
		e, peer := &s[i], &s[1-i]
		shift := 0xfffe - e.credits.filled
		for _, count := range []*uint16{&e.credits.posted, &e.credits.announced, &e.credits.filled, &peer.credits.granted, &peer.credits.spent} {
			*count += shift
		}
		for j := range e.wire.n {
			e.wire.items[j] += shift
		}
	}
	n, seen := m.index[s]
	if !seen {
		n = len(m.states)
		m.index[s], m.states = n, append(m.states, s)
	}
	return n
}

func (m *model) explore(start modelState) {
	m.intern(start)
	for n := 0; n < len(m.states); n++ {
		var steps []modelStep
		for i := range 2 {
			for action := range 4 {
				s := m.states[n]
				e, peer := &s[i], &s[1-i]
				switch {
				case action == 0 && !e.wants:
					e.wants = true
				case action == 1 && peer.wire.n > 0:
					if err := e.credits.arrived(peer.wire.pop()); err != nil {
						m.t.Fatalf("an honest frame was refused: %v: %+v", err, s)
					}
					e.held++
				case action == 2 && e.held > 0:
					e.held--
					e.credits.reposted()
				case action == 3 && e.completions.n > 0:
					covers := int(e.completions.pop())
					e.slots.completed(covers)
					e.queued -= covers
				default:
					continue
				}
				step := modelStep{newWrite: action == 0}
				step.sentData[i] = m.pump(&s, i)
				step.to = m.intern(s)
				steps = append(steps, step)
			}
		}
		m.steps = append(m.steps, steps)
	}
}

// endless reports whether the steps that keep allows can go on for ever.
func (m *model) endless(keep func(from int, step modelStep) bool) bool {
	entries := make([]int, len(m.states))
	for from, steps := range m.steps {
		for _, step := range steps {
			if keep(from, step) {
				entries[step.to]++
			}
		}
	}
	var order []int
	for n, count := range entries {
		if count == 0 {
			order = append(order, n)
		}
	}
	for i := 0; i < len(order); i++ {
		for _, step := range m.steps[order[i]] {
			if keep(order[i], step) {
				if entries[step.to]--; entries[step.to] == 0 {
					order = append(order, step.to)
				}
			}
		}
	}
	return len(order) < len(m.states)
}

func TestCreditRuleInEveryState(t *testing.T) {
	for _, c := range []struct{ a, b, send, reserves int }{
		{3, 3, 1, 0}, {3, 3, 2, 0}, {3, 3, 4, 0}, {3, 4, 1, 0}, {4, 4, 2, 0}, {3, 6, 2, 0}, {4, 5, 1, 0}, {5, 5, 1, 0},
		{4, 4, 2, 1}, {4, 4, 2, 2}, {3, 4, 1, 2}, {4, 5, 1, 2}, {5, 5, 1, 1}, {4, 6, 2, 2},
	} {
		t.Run(fmt.Sprintf("receives %d and %d, sends %d, %d ends with a reserve", c.a, c.b, c.send, c.reserves), func(t *testing.T) {
			m := &model{t: t, sendDepth: c.send, index: map[modelState]int{}}
			start := modelState{
				{credits: newCredits(c.a, c.b), slots: newSendSlots(c.send)},
				{credits: newCredits(c.b, c.a), slots: newSendSlots(c.send)},
			}
			for i := range c.reserves {
				start[i].credits.reserve()
			}
			m.explore(start)
			t.Logf("%d states", len(m.states))

			for n, s := range m.states {
				moves := false
				for _, step := range m.steps[n] {
					moves = moves || !step.newWrite
				}
				if !moves && (s[0].wants || s[1].wants) {
					t.Fatalf("deadlock: %+v", s)
				}
			}
			if m.endless(func(_ int, step modelStep) bool { return !step.newWrite }) {
				t.Error("frames can go on for ever with nothing written")
			}
			for i := range 2 {
				if m.endless(func(from int, step modelStep) bool { return m.states[from][i].wants && !step.sentData[i] }) {
					t.Errorf("end %d can wait for ever while the other sends", i)
				}
			}
		})
	}
}

func TestCreditsRefuseCheating(t *testing.T) {
	c := newCredits(3, 3)
	if err := c.arrived(4); err == nil {
		t.Error("a credit beyond the peer's depth was taken")
	}
	c.spend()
	if err := c.arrived(2); err == nil {
		t.Error("a credit was taken back")
	}
	for range 3 {
		if err := c.arrived(4); err != nil {
			t.Fatal(err)
		}
		c.reposted()
	}
	if err := c.arrived(4); err == nil {
		t.Error("a frame was taken for a receive that was posted but never announced")
	}
}
