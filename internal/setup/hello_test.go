package setup

import (
	"encoding/hex"
	"errors"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

var (
	params        = link.Params{RecvDepth: 16, ReadDepth: 4, SmallSize: 2 << 10, LargeSize: 68 << 10}
	sample        = newHello(Offer{Link: params, Window: 4 << 20})
	messageSample = newHello(Offer{Link: params, Window: 4 << 20, Messages: &Messages{MaxSize: 1 << 20, Token: 0x04030201, Data: []byte("hi")}})
)

func TestGoldenHello(t *testing.T) {
	for wire, h := range map[string]hello{
		"534c4345" + "1c010100" + "00000000" + "10040000" + "00080000" + "00100100" + "00004000":                                                                     sample,
		"534c4345" + "27818100" + "00000000" + "10040000" + "00080000" + "00100100" + "00004000" + "00001000" + "01020304" + "026869":                                messageSample,
		"534c4345" + "1c010108" + "00000000" + "00000400" + strings.Repeat("00", 12):                                                                                 {oldest: 1, newest: 1, refusal: refusedMTU, Offer: Offer{MTU: 1024}},
		"534c4345" + "2e010100" + "07000000" + "10040000" + "00080000" + "00100100" + "00004000" + "3412" + "aa" + strings.Repeat("00", 15):                          newHello(Offer{Link: params, Window: 4 << 20, Wills: true, Bond: Bond{Kind: TieOnly, Port: 0x1234, Digest: tie.Digest{0xaa}}}),
		"534c4345" + "38010100" + "08000000" + "10040000" + "00080000" + "00100100" + "00004000" + "0102030405060708" + "09000000" + "bb" + strings.Repeat("00", 15): newHello(Offer{Link: params, Window: 4 << 20, Bond: Bond{Kind: Join, ID: tie.ID{1, 2, 3, 4, 5, 6, 7, 8}, Epoch: 9, Digest: tie.Digest{0xbb}}}),
		"534c4345" + "1c010103" + strings.Repeat("00", 20):                                                                                                           {oldest: 1, newest: 1, refusal: refusedBacklog},
	} {
		b := h.encode()
		if hex.EncodeToString(b) != wire || len(b) > verbs.MaxPrivateSize {
			t.Errorf("encoded %x, want %s", b, wire)
		}
		// InfiniBand pads private data with zeros.
		if got, err := parseHello(append(b, make([]byte, 168)...)); err != nil || !reflect.DeepEqual(got, h) {
			t.Errorf("parsed %+v, %v, want %+v", got, err, h)
		}
	}
}

func TestLaterVersions(t *testing.T) {
	later := sample
	later.newest = 7
	b := append(later.encode(), 1, 2, 3, 4)
	b[4] = byte(len(b))
	copy(b[8:], "\xff\xff\xff\xff") // every feature, and the fields of none
	h, err := parseHello(b)
	if err == nil {
		_, err = h.check(streamVersion)
	}
	if err != nil || h.Link != sample.Link {
		t.Errorf("a later peer that still speaks version 1: %+v, %v", h, err)
	}

	later.oldest = 2
	if why, err := later.check(streamVersion); why != refusedVersion || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("a peer that has dropped version 1: %v, %v", why, err)
	}
	if err := rejection(refusal(200).encode(streamVersion), nil, sample.Offer); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("an unknown refusal: %v", err)
	}
}

func FuzzHello(f *testing.F) {
	f.Add(sample.encode())
	f.Add(refusedMemory.encode(streamVersion))
	f.Add(messageSample.encode())
	f.Add(encodeReason("no"))
	f.Add(newHello(Offer{Link: params, Window: 1 << 20, Bond: Bond{Kind: Tie, Port: 1}}).encode())
	f.Add(newHello(Offer{Link: params, Window: 1 << 20, Bond: Bond{Kind: Join, Epoch: 1}}).encode())
	f.Add([]byte("GET / HTTP/1.1\r\nHost: example.com\r\n\r\n"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if err := rejection(b, errForeign, messageSample.Offer); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("rejection gave %v", err)
		}
		h, err := parseHello(b)
		if err != nil {
			return
		}
		if again, err := parseHello(h.encode()); err != nil || !reflect.DeepEqual(again, h) {
			t.Fatalf("%+v came back as %+v, %v", h, again, err)
		}
		if _, err := h.check(streamVersion); err == nil && (h.Link.SmallSize <= link.HeaderSize || h.Link.RecvDepth > link.MaxDepth || h.Window == 0) {
			t.Fatalf("%+v was accepted", h)
		}
	})
}

func TestGoldenReason(t *testing.T) {
	if got, want := hex.EncodeToString(encodeReason("no")), "534c4345"+"38818107"+"026e6f"+strings.Repeat("00", 45); got != want {
		t.Errorf("encoded %s, want %s", got, want)
	}
	long := strings.Repeat("x", maxReason-1)
	if got, _ := errors.AsType[Rejection](rejection(encodeReason(long+"é and more"), nil, messageSample.Offer)); string(got) != long {
		t.Errorf("a long reason came back as %q", got)
	}
}

func TestStreamsAndMessagesRefuseEachOther(t *testing.T) {
	everyVersion := sample
	everyVersion.newest = 255
	for _, c := range []struct {
		peer hello
		own  uint8
	}{{sample, messageVersion}, {everyVersion, messageVersion}, {messageSample, streamVersion}} {
		if why, err := c.peer.check(c.own); why != refusedVersion || !strings.Contains(err.Error(), "package cm") {
			t.Errorf("version %d checking %+v: %v, %v", c.own, c.peer, why, err)
		}
	}
}
