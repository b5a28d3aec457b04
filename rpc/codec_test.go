package rpc

import (
	"bytes"
	"fmt"
	"testing"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func prose(n int) []byte {
	var b []byte
	for i := 0; len(b) < n; i++ {
		b = fmt.Appendf(b, "line %d of a text that says much the same again and again\n", i)
	}
	return b[:n]
}

func TestCompression(t *testing.T) {
	sizes := []int{0, 255, 256, 64 * kib, 64*kib + 1, mib + 300}
	if testenv.InVM() {
		sizes = []int{256, 300 * kib}
	}
	for _, codec := range []Compression{Snappy, Zstd} {
		s := fabric.serve(t, nil)
		c := s.client(t, &ClientConfig{Config: Config{Checksum: true}, Compression: codec})
		echoAll := func(content func(int) []byte) {
			for _, size := range sizes {
				must(t, roundTrip(patient(t), c, "echo", content(size)))
				must(t, roundTripBuffers(patient(t), c, "echo-buffers", content(size)))
			}
		}
		echoAll(func(n int) []byte { return noise(1, n) })
		if saved := c.Stats().SavedByCompression + s.Stats().SavedByCompression; saved != 0 {
			t.Errorf("codec %d claims to save %d bytes of noise", codec, saved)
		}
		echoAll(prose)
		for _, st := range []Stats{c.Stats(), s.Stats()} {
			if st.SavedByCompression < uint64(sizes[len(sizes)-1]/2) {
				t.Errorf("codec %d saved little: %+v", codec, st)
			}
		}
	}
}

func TestCompressionIsNegotiated(t *testing.T) {
	for _, tc := range []struct {
		codec           Compression
		refused, shrunk bool
	}{{NoCompression, false, false}, {Snappy, false, true}, {Zstd, false, true}, {Zstd, true, false}} {
		s := pipe().serve(t, &ServerConfig{DisableCompression: tc.refused})
		var out, in atomic.Int64
		c := s.client(t, &ClientConfig{Compression: tc.codec, Dial: tapped(s.on, func(b []byte) []byte {
			out.Add(int64(len(b)))
			return b
		}, func(b []byte) { in.Add(int64(len(b))) })})
		must(t, roundTrip(patient(t), c, "echo", prose(100*kib)))
		if out.Load() < 50*kib != tc.shrunk || in.Load() < 50*kib != tc.shrunk {
			t.Errorf("%+v: 100 KiB took %d bytes out and %d back", tc, out.Load(), in.Load())
		}
	}
}

func TestChecksumCatchesDamage(t *testing.T) {
	const mark = "fragile"
	damage := func(b []byte) {
		if i := bytes.Index(b, []byte(mark)); i >= 0 {
			b[i] ^= 1
		}
	}
	for _, tc := range []struct{ onServer, inRequest bool }{{false, false}, {false, true}, {true, false}, {true, true}} {
		s := pipe().serve(t, &ServerConfig{Config: Config{Checksum: tc.onServer}})
		g := s.gate("see")
		g.open()
		dial := tapped(s.on, nil, damage)
		if tc.inRequest {
			dial = tapped(s.on, func(b []byte) []byte { damage(b); return b }, nil)
		}
		c := s.client(t, &ClientConfig{Config: Config{Checksum: !tc.onServer}, Dial: dial})
		for _, size := range []int{kib, mib + 100*kib} {
			req := make([]byte, size)
			copy(req[size-200:], mark+mark) // one of them is whole in some read
			unsent := tc.inRequest && size == kib
			wantError(t, roundTrip(patient(t), c, "see", req), DataLoss, unsent, "CRC32C")
			wantError(t, roundTripBuffers(patient(t), c, "echo-buffers", req), DataLoss, unsent, "CRC32C")
			must(t, roundTrip(patient(t), c, "echo", make([]byte, size)))
		}
		if tc.inRequest && len(g.entered) > 0 {
			t.Error("a handler got a damaged request")
		}
	}
}
