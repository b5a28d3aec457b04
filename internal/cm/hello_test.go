package cm

import (
	"encoding/hex"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

var sample = hello{
	oldest: 1, newest: 1, window: 4 << 20,
	peer: rcqp.Peer{RecvDepth: 16, ReadDepth: 4, SmallSize: 2 << 10, LargeSize: 68 << 10},
}

func TestGoldenHello(t *testing.T) {
	for wire, h := range map[string]hello{
		"534c4345" + "1c010100" + "00000000" + "10040000" + "00080000" + "00100100" + "00004000": sample,
		"534c4345" + "1c010103" + strings.Repeat("00", 20):                                       {oldest: 1, newest: 1, refusal: refusedBacklog},
	} {
		b := h.encode()
		if hex.EncodeToString(b) != wire || len(b) > verbs.MaxPrivateSize {
			t.Errorf("encoded %x, want %s", b, wire)
		}
		// InfiniBand pads private data with zeros.
		if got, err := parseHello(append(b, make([]byte, 168)...)); err != nil || got != h {
			t.Errorf("parsed %+v, %v, want %+v", got, err, h)
		}
	}
}

func TestLaterVersions(t *testing.T) {
	later := sample
	later.newest, later.features = 7, 0xffffffff
	b := append(later.encode(), 1, 2, 3, 4)
	b[4] = byte(len(b))
	h, err := parseHello(b)
	if err == nil {
		_, err = h.check()
	}
	if err != nil || h.peer != sample.peer {
		t.Errorf("a later peer that still speaks version 1: %+v, %v", h, err)
	}

	later.oldest = 2
	if why, err := later.check(); why != refusedVersion || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("a peer that has dropped version 1: %v, %v", why, err)
	}
	if err := rejection(refusal(200).encode(), nil); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("an unknown refusal: %v", err)
	}
}

func FuzzHello(f *testing.F) {
	f.Add(sample.encode())
	f.Add(refusedMemory.encode())
	f.Add([]byte("GET / HTTP/1.1\r\nHost: example.com\r\n\r\n"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if err := rejection(b, errForeign); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("rejection gave %v", err)
		}
		h, err := parseHello(b)
		if err != nil {
			return
		}
		if again, err := parseHello(h.encode()); err != nil || again != h {
			t.Fatalf("%+v came back as %+v, %v", h, again, err)
		}
		if _, err := h.check(); err == nil && (h.peer.SmallSize <= rcqp.HeaderSize || h.peer.RecvDepth > rcqp.MaxDepth || h.window == 0) {
			t.Fatalf("%+v was accepted", h)
		}
	})
}
