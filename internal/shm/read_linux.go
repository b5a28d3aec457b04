package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A READ is served by the library that owns the memory, in pieces, so the peer
// never maps anything but the rings.
const (
	readPieceSize = 64 << 10
	// piecesPerPoll keeps one Poll short.
	piecesPerPoll = 4
)

type readRequest struct {
	addr      uint64
	key, size uint32
}

type window struct {
	key    uint32
	mem    []byte
	addr   uint64        // by which the peer knows mem
	region *verbs.Region // nil until the window is bound
}

func (q *qp) NewWindow() (*verbs.Window, error) {
	q.windowsMu.Lock()
	defer q.windowsMu.Unlock()
	if q.windows == nil {
		q.windows = map[uint32]*window{}
	}
	key := windowKey()
	for q.windows[windowIndex(key)] != nil {
		key = windowKey()
	}
	q.windows[windowIndex(key)] = &window{key: ^key}
	return &verbs.Window{Key: key}, nil
}

func (q *qp) CloseWindow(w *verbs.Window) error {
	q.windowsMu.Lock()
	defer q.windowsMu.Unlock()
	bound := q.windows[windowIndex(w.Key)]
	if bound == nil {
		return fmt.Errorf("closing a window twice: %w", syscall.EINVAL)
	}
	if bound.region != nil {
		bound.region.Handle.(*registration).windows.Add(-1)
	}
	delete(q.windows, windowIndex(w.Key))
	return nil
}

func (q *qp) CopyWindow(w *verbs.Window) {
	q.windowsMu.Lock()
	defer q.windowsMu.Unlock()
	if open := q.windows[windowIndex(w.Key)]; open != nil {
		open.mem = bytes.Clone(open.mem)
	}
}

func (q *qp) AbandonReads(dst []byte) {
	target := verbs.Region{Mem: dst}
	for _, queue := range [...]*fifo.Queue[work]{&q.reads, &q.waiting} {
		for i := range queue.Len() {
			if w := queue.At(i); w.Op == verbs.OpRead && target.Contains(w.Buf) {
				w.abandoned = true
			}
		}
	}
}

func (q *qp) bind(wr *verbs.SendWR) verbs.Status {
	q.windowsMu.Lock()
	defer q.windowsMu.Unlock()
	w := q.windows[windowIndex(wr.Window.Key)]
	if w == nil || w.region != nil || w.key == wr.Window.Key || !permits(wr.Region, wr.Buf, verbs.WindowBind) {
		return verbs.BindError
	}
	*w = window{wr.Window.Key, wr.Buf, verbs.Address(wr.Buf), wr.Region}
	wr.Region.Handle.(*registration).windows.Add(1)
	return verbs.Success
}

func (q *qp) invalidate(key uint32) verbs.Status {
	q.windowsMu.Lock()
	defer q.windowsMu.Unlock()
	w := q.windows[windowIndex(key)]
	if w == nil || w.region == nil || w.key != key {
		return verbs.BindError
	}
	w.region.Handle.(*registration).windows.Add(-1)
	*w = window{key: key}
	return verbs.Success
}

func (q *qp) startRead(wr work) bool {
	var request [readRequestSize]byte
	binary.LittleEndian.PutUint64(request[0:], wr.RemoteAddr)
	binary.LittleEndian.PutUint32(request[8:], wr.RemoteKey)
	binary.LittleEndian.PutUint32(request[12:], uint32(len(wr.Buf)))
	if q.reads.Len() == q.readDepth || !q.put(recordRead, request[:], nil) {
		return false
	}
	q.reads.Push(wr)
	return true
}

// takeData copies a piece into the oldest READ, whose Buf is what remains of it.
func (q *qp) takeData(piece []byte) error {
	if q.reads.Len() == 0 || len(piece) == 0 || len(piece) > len(q.reads.At(0).Buf) {
		return errCorrupt
	}
	r := q.reads.At(0)
	if !r.abandoned {
		if !permits(r.Region, r.Buf, verbs.LocalWrite) {
			q.endRead(verbs.LocalProtection)
			return nil
		}
		copy(r.Buf, piece)
	}
	r.Buf = r.Buf[len(piece):]
	if len(r.Buf) == 0 {
		q.endRead(verbs.Success)
	}
	return nil
}

func (q *qp) endRead(status verbs.Status) {
	r := q.reads.Pop()
	q.complete(&r.SendWR, r.number, status)
}

// checkRefused fails the oldest READ if the peer has refused it and sent all
// that came before.
func (q *qp) checkRefused() {
	if q.out.ctl.refused.load() != 0 && q.in.empty() {
		q.endRead(verbs.RemoteAccessError)
	}
}

func (q *qp) takeRequest(body []byte) error {
	if len(body) != readRequestSize {
		return errCorrupt
	}
	if q.serving.Len() == q.readDepth {
		return errors.New("the peer issued more READs than it agreed to")
	}
	q.serving.Push(readRequest{
		addr: binary.LittleEndian.Uint64(body[0:]),
		key:  binary.LittleEndian.Uint32(body[8:]),
		size: binary.LittleEndian.Uint32(body[12:]),
	})
	return nil
}

// serve answers READs while there is room. It checks the key for every piece,
// so that revoking one takes effect at once.
func (q *qp) serve() error {
	for range piecesPerPoll {
		if q.serving.Len() == 0 || q.failed {
			break
		}
		r := q.serving.At(0)
		n, allowed := q.servePiece(r)
		if !allowed {
			q.in.ctl.refused.store(uint32(verbs.RemoteAccessError))
			q.wakePeer()
			return verbs.PeerFault(errors.New("the peer tried to reach memory that was not exposed to it"))
		}
		if n == 0 {
			break
		}
		r.addr += uint64(n)
		r.size -= n
		if r.size == 0 {
			q.serving.Pop()
		}
	}
	return nil
}

func (q *qp) servePiece(r *readRequest) (n uint32, allowed bool) {
	q.windowsMu.Lock()
	defer q.windowsMu.Unlock()
	var mem []byte
	var addr uint64
	if w := q.windows[windowIndex(r.key)]; w != nil && w.key == r.key {
		mem, addr = w.mem, w.addr
	} else if v, ok := readable.Load(r.key); ok {
		region := v.(*verbs.Region)
		reg := region.Handle.(*registration)
		reg.serving.RLock()
		defer reg.serving.RUnlock()
		if !reg.dead.Load() {
			mem, addr = region.Mem, verbs.Address(region.Mem)
		}
	}
	off := r.addr - addr
	if r.size == 0 || off > uint64(len(mem)) || uint64(r.size) > uint64(len(mem))-off {
		return 0, false
	}
	n = min(r.size, readPieceSize)
	if !q.put(recordData, race.Snapshot(mem[off:][:n]), nil) {
		return 0, true
	}
	return n, true
}
