package verbs_test

import (
	"bytes"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const writable = verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite

// postWrites posts a chain as a link does: unsignalled WRITEs, and an empty READ that shows them
// placed. It returns the bytes for each target.
func (e *end) postWrites(key uint32, targets ...[]byte) (sources [][]byte) {
	var chain []verbs.SendWR
	for _, target := range targets {
		r := e.register(randomBytes(len(target)), 0)
		chain = append(chain, verbs.SendWR{ID: 2, Op: verbs.OpWrite, RemoteKey: key, RemoteAddr: verbs.Address(target), Buf: r.Mem, Region: r})
		sources = append(sources, r.Mem)
	}
	r := e.register(make([]byte, 1), verbs.LocalWrite)
	e.post(append(chain, verbs.SendWR{ID: 3, Op: verbs.OpRead, Signal: true, RemoteKey: 1, Buf: r.Mem[:0], Region: r})...)
	return sources
}

func (e *end) expectWrites(key uint32, targets ...[]byte) {
	e.t.Helper()
	sources := e.postWrites(key, targets...)
	e.expect(3, verbs.Success)
	for i, target := range targets {
		if !bytes.Equal(target, sources[i]) {
			e.t.Fatalf("WRITE %d, of %d bytes, was not placed", i, len(target))
		}
	}
}

func (e *end) expectWriteRefused(key uint32, target []byte) {
	e.t.Helper()
	before := bytes.Clone(target)
	e.postWrites(key, target)
	if c := e.next(); c.Status == verbs.Success || c.Status != verbs.RemoteAccessError && !e.Device().Limits().IWARP {
		e.t.Errorf("work %d ended with %v, want the WRITE to be refused", c.ID, c.Status)
	}
	if !bytes.Equal(target, before) {
		e.t.Error("a refused WRITE changed the memory")
	}
}

func TestWriteRegion(t *testing.T) {
	a, b := pair(t)
	for _, e := range []*end{a, b} {
		r := e.peer.register(make([]byte, 1<<20), writable)
		e.expectWrites(r.RKey, r.Mem[5:6], r.Mem[100_000:], r.Mem[4095:70000])
		if len(bytes.Trim(r.Mem[70000:100_000], "\x00")) > 0 || r.Mem[4]|r.Mem[6]|r.Mem[4094] != 0 {
			t.Error("a WRITE went beyond its range")
		}
	}
}

func TestWriteOfRegionRefused(t *testing.T) {
	mem := make([]byte, 3*4096)
	inside := mem[4096:8192]
	for name, tc := range map[string]struct {
		access verbs.Access
		target []byte
	}{
		"before the start": {writable, mem[4095:4200]},
		"past the end":     {writable, mem[8100:8193]},
		"only for reading": {writable &^ verbs.RemoteWrite, inside},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t)
			a.expectWriteRefused(b.register(inside, tc.access).RKey, tc.target)
		})
	}
}

func TestWriteThroughWindow(t *testing.T) {
	const from, to = 5000, 205000
	mem := make([]byte, to+5000)
	for name, then := range map[string]func(t *testing.T, a, b *end, key uint32, under *verbs.Region){
		"past the end": func(_ *testing.T, a, _ *end, key uint32, _ *verbs.Region) {
			a.expectWriteRefused(key, mem[to-9:to+1])
		},
		"the key of the region": func(_ *testing.T, a, _ *end, _ uint32, under *verbs.Region) {
			a.expectWriteRefused(under.RKey, mem[from:from+9])
		},
		"revoked": func(t *testing.T, a, b *end, key uint32, _ *verbs.Region) {
			must(t, b.closeWindows())
			a.expectWriteRefused(key, mem[from:from+9])
		},
		"bound again for reading": func(_ *testing.T, a, b *end, _ uint32, under *verbs.Region) {
			w := b.windows[0]
			b.post(verbs.SendWR{ID: 10, Op: verbs.OpInvalidate, Signal: true, Window: w})
			b.expect(10, verbs.Success)
			w.NextKey()
			b.post(verbs.SendWR{ID: 11, Op: verbs.OpBind, Signal: true, Buf: mem[from:to], Region: under, Window: w})
			b.expect(11, verbs.Success)
			a.expectWriteRefused(w.Key, mem[from:from+9])
		},
		"another QP": func(t *testing.T, a, _ *end, key uint32, _ *verbs.Region) {
			other, _ := pair(t)
			other.expectWriteRefused(key, mem[from:from+9])
			a.expectWrites(key, mem[from:to])
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t)
			key, under := b.bind(mem, from, to, true)
			a.expectWrites(key, mem[from:from+1], mem[from+1:to])
			a.expectRead(key, mem[from:to])
			then(t, a, b, key, under)
		})
	}
}
