package verbs_test

import (
	"bytes"
	"errors"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// readWR returns a READ of size bytes into new memory.
func (e *end) readWR(id uint64, key uint32, addr uint64, size int) verbs.SendWR {
	access := verbs.LocalWrite
	if e.Device().Limits().IWARP {
		access |= verbs.RemoteWrite
	}
	r := e.register(make([]byte, size), access)
	return verbs.SendWR{ID: id, Op: verbs.OpRead, Signal: true, RemoteKey: key, RemoteAddr: addr, Buf: r.Mem, Region: r}
}

func (e *end) expectRead(key uint32, remote []byte) {
	e.t.Helper()
	wr := e.readWR(1, key, verbs.Address(remote), len(remote))
	e.post(wr)
	e.expect(1, verbs.Success)
	if !bytes.Equal(wr.Buf, remote) {
		e.t.Fatalf("a READ of %d bytes got wrong data", len(remote))
	}
}

func (e *end) expectReadRefused(key uint32, remote []byte) {
	e.t.Helper()
	wr := e.readWR(1, key, verbs.Address(remote), len(remote))
	e.post(wr)
	// iWARP ends the connection, which may flush the READ before it is blamed.
	if c := e.next(); c.ID != 1 || c.Status == verbs.Success || c.Status != verbs.RemoteAccessError && !e.Device().Limits().IWARP {
		e.t.Errorf("work %d ended with %v, want the READ to be refused", c.ID, c.Status)
	}
	if len(bytes.Trim(wr.Buf, "\x00")) > 0 {
		e.t.Error("a refused READ got data")
	}
}

// bind binds a window to mem[from:to], on the narrowest region that it needs.
func (e *end) bind(mem []byte, from, to int, writable bool) (key uint32, under *verbs.Region) {
	e.t.Helper()
	switch e.Device().Limits().Windows {
	case verbs.NoWindows:
		if w, err := e.qp.NewWindow(); err == nil {
			e.t.Fatalf("a device without windows made %+v", w)
		}
		e.t.Skip("the device has no memory windows")
	case verbs.LooseWindows:
		under = e.register(mem[from:to], verbs.LocalWrite|verbs.WindowBind)
	case verbs.ExactWindows:
		under = e.register(mem, verbs.LocalWrite|verbs.WindowBind)
	}
	w, err := e.qp.NewWindow()
	must(e.t, err)
	e.windows = append(e.windows, w)
	e.post(verbs.SendWR{ID: 9, Op: verbs.OpBind, Signal: true, Writable: writable, Buf: mem[from:to], Region: under, Window: w})
	e.expect(9, verbs.Success)
	return w.Key, under
}

func TestReadRegion(t *testing.T) {
	a, b := pair(t)
	for _, e := range []*end{a, b} {
		r := e.peer.register(randomBytes(1<<20), verbs.RemoteRead)
		e.expectRead(r.RKey, r.Mem[5:6])
		e.expectRead(r.RKey, r.Mem[4095:70000])
		e.expectRead(r.RKey, r.Mem)
	}
}

func TestReadsBeyondTheDepthWait(t *testing.T) {
	a, b := pair(t)
	const count, size = 4 * readDepth, 20000
	r := b.register(randomBytes(count*size), verbs.RemoteRead)
	var wrs []verbs.SendWR
	for i := range count {
		wrs = append(wrs, a.readWR(uint64(i), r.RKey, verbs.Address(r.Mem[i*size:]), size))
	}
	a.post(wrs...)
	for i, wr := range wrs {
		if a.expect(wr.ID, verbs.Success); !bytes.Equal(wr.Buf, r.Mem[i*size:][:size]) {
			t.Errorf("READ %d got wrong data", i)
		}
	}
}

func TestReadOfRegionRefused(t *testing.T) {
	mem := randomBytes(3 * 4096)
	inside := mem[4096:8192]
	for name, tc := range map[string]struct {
		access verbs.Access
		target []byte
	}{
		"before the start": {verbs.RemoteRead, mem[4095:4200]},
		"past the end":     {verbs.RemoteRead, mem[8100:8193]},
		"no remote access": {verbs.LocalWrite, inside},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t)
			b.recv(8, 2) // on Soft-RoCE its flush is all that the owner sees
			a.expectReadRefused(b.register(inside, tc.access).RKey, tc.target)
			b.expectFailure()
		})
	}
	t.Run("deregistered", func(t *testing.T) {
		a, b := pair(t)
		r, err := b.Device().Register(inside, verbs.RemoteRead)
		must(t, err)
		a.expectRead(r.RKey, inside)
		must(t, b.Device().Deregister(r))
		a.expectReadRefused(r.RKey, inside)
	})
}

func TestReadThroughWindow(t *testing.T) {
	const from, to = 5000, 205000
	mem := randomBytes(to + 5000)
	for name, then := range map[string]func(t *testing.T, a, b *end, key uint32, under *verbs.Region){
		"part": func(_ *testing.T, a, _ *end, key uint32, _ *verbs.Region) {
			a.expectRead(key, mem[from+1:to-1])
		},
		"before the start": func(_ *testing.T, a, _ *end, key uint32, _ *verbs.Region) {
			a.expectReadRefused(key, mem[from-1:from+9])
		},
		"past the end": func(_ *testing.T, a, _ *end, key uint32, _ *verbs.Region) {
			a.expectReadRefused(key, mem[to-9:to+1])
		},
		"the key of the region": func(_ *testing.T, a, _ *end, _ uint32, under *verbs.Region) {
			a.expectReadRefused(under.RKey, mem[from:to])
		},
		"revoked": func(t *testing.T, a, b *end, key uint32, _ *verbs.Region) {
			must(t, b.closeWindows())
			a.expectReadRefused(key, mem[from:to])
		},
		"invalidated and bound again": func(t *testing.T, a, b *end, key uint32, under *verbs.Region) {
			w := b.windows[0]
			b.post(verbs.SendWR{ID: 10, Op: verbs.OpInvalidate, Signal: true, Window: w})
			b.expect(10, verbs.Success)
			w.NextKey()
			b.post(verbs.SendWR{ID: 11, Op: verbs.OpBind, Signal: true, Buf: mem[from:to], Region: under, Window: w})
			b.expect(11, verbs.Success)
			a.expectRead(w.Key, mem[from:to])
			a.expectReadRefused(key, mem[from:to])
		},
		"another QP": func(t *testing.T, a, _ *end, key uint32, _ *verbs.Region) {
			other, _ := pair(t)
			other.expectReadRefused(key, mem[from:to])
			a.expectRead(key, mem[from:to])
		},
		"deregistering under it": func(t *testing.T, a, b *end, key uint32, under *verbs.Region) {
			if err := b.Device().Deregister(under); !errors.Is(err, syscall.EBUSY) && !errors.Is(err, syscall.EINVAL) {
				t.Fatalf("Deregister gave %v", err)
			}
			a.expectRead(key, mem[from:to])
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t)
			key, under := b.bind(mem, from, to, false)
			a.expectRead(key, mem[from:to])
			then(t, a, b, key, under)
		})
	}
}
