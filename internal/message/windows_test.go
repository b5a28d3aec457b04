package message

import (
	"encoding/hex"
	"errors"
	"math"
	"slices"
	"syscall"
	"testing"
)

func arrive(w *Windows, kind byte, id uint64) error {
	c := control(kind, id)
	_, _, err := w.Arrived(c[:])
	return err
}

func drain(w *Windows) (due []Control) {
	for w.Due() != nil {
		due = append(due, Control(w.Due()))
		w.Sent()
	}
	return due
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestGoldenControls(t *testing.T) {
	const id = 0x0102030405060708
	var owner, reader Windows
	owner.Revoke(id)
	revoked, _, err := reader.Arrived(owner.Due())
	if got := hex.EncodeToString(owner.Due()); got != "010807060504030201" || revoked != id || err != nil {
		t.Errorf("Revoke is %s, and gave %x, %v", got, revoked, err)
	}
	_, answered, err := owner.Arrived(reader.Due())
	if got := hex.EncodeToString(reader.Due()); got != "020807060504030201" || answered != id || err != nil || owner.Closing(id) {
		t.Errorf("Revoked is %s, and gave %x, %v", got, answered, err)
	}
}

func TestAnswerWaitsForReads(t *testing.T) {
	var w Windows
	noError(t, errors.Join(w.BeginRead(1), w.BeginRead(1), w.BeginRead(2), arrive(&w, kindRevoke, 1)))
	if err := w.BeginRead(1); !errors.Is(err, ErrWindowClosed) {
		t.Errorf("a READ of a revoked window gave %v", err)
	}
	w.EndRead(1)
	w.EndRead(2)
	if due := drain(&w); due != nil {
		t.Errorf("%x is due under a READ", due)
	}
	w.EndRead(1)
	if due := drain(&w); !slices.Equal(due, []Control{control(kindRevoked, 1)}) || len(w.reads) != 0 {
		t.Errorf("%x is due, and %v are counted", due, w.reads)
	}
}

func TestRevokedSpansJoin(t *testing.T) {
	for _, c := range []struct {
		ids  []uint64
		want []span
	}{
		{[]uint64{1, 2, 3}, []span{{1, 3}}},
		{[]uint64{3, 2, 1}, []span{{1, 3}}},
		{[]uint64{1, 3, 2}, []span{{1, 3}}},
		{[]uint64{5, 1, 3, 6}, []span{{1, 1}, {3, 3}, {5, 6}}},
		{[]uint64{math.MaxUint64, 1}, []span{{1, 1}, {math.MaxUint64, math.MaxUint64}}},
	} {
		var w Windows
		for _, id := range c.ids {
			noError(t, arrive(&w, kindRevoke, id))
		}
		if !slices.Equal(w.revoked, c.want) {
			t.Errorf("%v gave %v, want %v", c.ids, w.revoked, c.want)
		}
	}
}

func TestHostileControls(t *testing.T) {
	const id = "\x01\x00\x00\x00\x00\x00\x00\x00"
	for name, c := range map[string]struct {
		frames []string
		broken bool // by the last
	}{
		"empty":           {[]string{""}, true},
		"short":           {[]string{"\x01" + id[:7]}, true},
		"window zero":     {[]string{"\x01\x00" + id[1:]}, true},
		"revoked twice":   {[]string{"\x01" + id, "\x01" + id}, true},
		"answered twice":  {[]string{"\x02" + id, "\x02" + id}, true},
		"never asked":     {[]string{"\x02\x02" + id[1:]}, true},
		"an unknown kind": {[]string{"\x03" + id, "\x00" + id}, false},
		"a longer frame":  {[]string{"\x01" + id + "more"}, false},
	} {
		var w Windows
		own, err := w.Open()
		w.Revoke(own)
		for _, frame := range c.frames {
			noError(t, err)
			_, _, err = w.Arrived([]byte(frame))
		}
		if (err != nil) != c.broken || c.broken && !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestHostileRevokesTakeBoundedMemory(t *testing.T) {
	var gaps, unanswered Windows
	var gapsErr, unansweredErr error
	for id := uint64(1); id <= 2*MaxWindows+1; id++ {
		gapsErr, unansweredErr = arrive(&gaps, kindRevoke, 2*id), arrive(&unanswered, kindRevoke, id)
		drain(&gaps)
		if id <= MaxWindows && (gapsErr != nil || unansweredErr != nil) {
			t.Fatalf("an honest peer's window %d gave %v and %v", id, gapsErr, unansweredErr)
		}
	}
	if gapsErr == nil || unansweredErr == nil {
		t.Errorf("endless gaps gave %v, and endless answers that cannot go %v", gapsErr, unansweredErr)
	}
}

func TestWindowLimit(t *testing.T) {
	var w Windows
	for want := uint64(1); want <= MaxWindows; want++ {
		if id, err := w.Open(); id != want || err != nil {
			t.Fatalf("window %d got the id %d: %v", want, id, err)
		}
	}
	w.Revoke(7)
	if _, err := w.Open(); err == nil {
		t.Fatal("a window opened before the peer had let go of another")
	}
	noError(t, arrive(&w, kindRevoked, 7))
	if id, err := w.Open(); id != MaxWindows+1 || err != nil {
		t.Errorf("got the id %d: %v", id, err)
	}
}

// FuzzWindows compares a reader with a plain model. Each byte is a step and a window.
func FuzzWindows(f *testing.F) {
	f.Add([]byte{4, 4, 6, 5, 4, 5, 14, 10, 8, 6})
	f.Fuzz(func(t *testing.T, steps []byte) {
		var w Windows
		reads, closed := map[uint64]int{}, map[uint64]bool{}
		for _, step := range steps {
			id := uint64(step >> 2)
			wasFree := closed[id] && reads[id] == 0
			switch step & 3 {
			case 0:
				if err := w.BeginRead(id); (err != nil) != closed[id] {
					t.Fatalf("a READ of %d gave %v", id, err)
				} else if err == nil {
					reads[id]++
				}
			case 1:
				if reads[id] > 0 {
					reads[id]--
					w.EndRead(id)
				}
			default:
				if err := arrive(&w, kindRevoke, id); (err != nil) != (closed[id] || id == 0) {
					t.Fatalf("a Revoke of %d gave %v", id, err)
				}
				closed[id] = id != 0
			}
			var want []Control
			if closed[id] && reads[id] == 0 && !wasFree {
				want = append(want, control(kindRevoked, id))
			}
			if due := drain(&w); !slices.Equal(due, want) {
				t.Fatalf("%x is due, want %x", due, want)
			}
		}
	})
}

func FuzzControls(f *testing.F) {
	f.Add([]byte("\x01\x01\x00\x00\x00\x00\x00\x00\x00\x02\x01\x00\x00\x00\x00\x00\x00\x00\x03"))
	f.Fuzz(func(t *testing.T, frames []byte) {
		var w Windows
		own, err := w.Open()
		noError(t, err)
		w.Revoke(own)
		for frame := range slices.Chunk(frames, len(Control{})) {
			revoked, answered, err := w.Arrived(frame)
			if err != nil {
				break
			}
			if answered != 0 && answered != own || w.open < 0 || revoked != 0 && w.BeginRead(revoked) == nil {
				t.Fatalf("%x revoked %d and answered %d, leaving %d open", frame, revoked, answered, w.open)
			}
		}
		for i, s := range w.revoked {
			if s.first > s.last || i > 0 && s.first-1 <= w.revoked[i-1].last {
				t.Fatalf("the spans %v touch, or are out of order", w.revoked)
			}
		}
	})
}
