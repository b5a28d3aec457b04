package message

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/link"
)

// A READ with a dead key ends the connection. So the owner asks before it revokes one:
//
//	owner                          reader
//	Revoke(id)                 --> posts no more READs of it, and waits for those in flight
//	frees the window           <-- Revoked(id)
//
// Windows holds both roles of one end. Each end numbers its own windows from 1.
type Windows struct {
	lastID uint64
	// open counts this end's windows, until the peer has answered their Revoke.
	open    int
	closing map[uint64]struct{}

	// revoked holds the ids of the peer's closed windows, as sorted spans that do not
	// touch. Each gap between two is an open window, which bounds their number.
	revoked []span
	reads   map[uint64]int

	due fifo.Queue[Control]
}

type span struct{ first, last uint64 }

// MaxWindows is how many windows one end may have open on a connection.
const MaxWindows = 1 << 16

// A Control is the payload of a control frame: a kind, and the id of a window.
type Control [9]byte

const (
	kindRevoke = iota + 1
	kindRevoked
)

func control(kind byte, id uint64) (c Control) {
	c[0] = kind
	binary.LittleEndian.PutUint64(c[1:], id)
	return c
}

// ErrWindowClosed is the error of reading a window that its owner has closed.
var ErrWindowClosed = errors.New("the window is closed")

// Open numbers a new window of this end.
func (w *Windows) Open() (id uint64, err error) {
	if w.open == MaxWindows {
		return 0, fmt.Errorf("the connection has %d windows open; close some, or expose larger ranges", MaxWindows)
	}
	w.open++
	w.lastID++
	return w.lastID, nil
}

// Revoke asks the peer to stop reading one of this end's windows.
func (w *Windows) Revoke(id uint64) {
	if w.closing == nil {
		w.closing = map[uint64]struct{}{}
	}
	w.closing[id] = struct{}{}
	w.due.Push(control(kindRevoke, id))
}

// Closing reports whether the peer has yet to answer a Revoke.
func (w *Windows) Closing(id uint64) bool {
	_, closing := w.closing[id]
	return closing
}

// BeginRead counts a READ of one of the peer's windows, unless that is closed.
func (w *Windows) BeginRead(id uint64) error {
	if _, closed := w.find(id); closed {
		return ErrWindowClosed
	}
	if w.reads == nil {
		w.reads = map[uint64]int{}
	}
	w.reads[id]++
	return nil
}

// EndRead notes that the device is done with that READ.
func (w *Windows) EndRead(id uint64) {
	w.reads[id]--
	if w.reads[id] > 0 {
		return
	}
	delete(w.reads, id)
	if _, closed := w.find(id); closed {
		w.due.Push(control(kindRevoked, id))
	}
}

// Arrived takes in a control frame. It returns the id of a window of the peer's whose
// READs must be cancelled, or of one of this end's that is no longer Closing, or neither.
func (w *Windows) Arrived(payload []byte) (revoked, answered uint64, err error) {
	if len(payload) < len(Control{}) {
		return 0, 0, link.Violation("it sent a control frame that is too short")
	}
	kind, id := payload[0], binary.LittleEndian.Uint64(payload[1:])
	switch kind {
	case kindRevoke:
		return id, 0, w.revokeArrived(id)
	case kindRevoked:
		if !w.Closing(id) {
			return 0, 0, link.Violation("it answered a Revoke that was not sent")
		}
		delete(w.closing, id)
		w.open--
		return 0, id, nil
	}
	return 0, 0, nil
}

func (w *Windows) revokeArrived(id uint64) error {
	i, closed := w.find(id)
	if closed || id == 0 {
		return link.Violation("it revoked a window that was not open")
	}
	if len(w.revoked) > MaxWindows+1 || w.due.Len() >= 2*MaxWindows {
		return link.Violation("it has too many windows open")
	}
	w.revoked = slices.Insert(w.revoked, i, span{id, id})
	w.join(i)
	w.join(i - 1)
	if w.reads[id] == 0 {
		w.due.Push(control(kindRevoked, id))
	}
	return nil
}

// find returns the index of the span that has id, or of the place for one.
func (w *Windows) find(id uint64) (int, bool) {
	return slices.BinarySearchFunc(w.revoked, id, func(s span, id uint64) int {
		return cmp.Compare(min(max(id, s.first), s.last), id)
	})
}

// join merges span i with the next, if they touch.
func (w *Windows) join(i int) {
	if i >= 0 && i+1 < len(w.revoked) && w.revoked[i].last+1 == w.revoked[i+1].first {
		w.revoked[i].last = w.revoked[i+1].last
		w.revoked = slices.Delete(w.revoked, i+1, i+2)
	}
}

// Due returns the payload of the next control frame to send, or nil.
func (w *Windows) Due() []byte {
	if w.due.Len() == 0 {
		return nil
	}
	return w.due.At(0)[:]
}

// Sent notes that it has gone.
func (w *Windows) Sent() { w.due.Pop() }
