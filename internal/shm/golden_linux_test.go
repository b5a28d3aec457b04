package shm

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// These tests also run for other byte orders and word sizes, under an emulator,
// so they use no socket and no memfd.

func fromHex(t *testing.T, text string, size int) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	must(t, err)
	return append(b, make([]byte, max(0, size-len(b)))...)
}

func checkBytes(t *testing.T, what string, got []byte, want string) {
	t.Helper()
	if b := fromHex(t, want, 0); !bytes.HasPrefix(got, b) {
		t.Errorf("%s:\n got %x\nwant %x", what, got[:len(b)], b)
	}
}

func TestGoldenGreeting(t *testing.T) {
	for _, tc := range []struct {
		g    greeting
		wire string
	}{{
		greeting{greetConnect, verbs.ConnParams{Private: []byte("abc"), ReadDepth: 16}, netip.MustParseAddrPort("127.0.0.1:4660")},
		"534c534d 01 01 10 03  00000000000000000000ffff7f000001 3412 000000000000  616263",
	}, {
		greeting{greetConnect, verbs.ConnParams{Private: []byte{}, ReadDepth: 1}, netip.MustParseAddrPort("[2001:db8::1]:80")},
		"534c534d 01 01 01 00  20010db8000000000000000000000001 5000",
	}, {
		greeting{greetAccept, verbs.ConnParams{Private: []byte{0xff}, ReadDepth: 2}, netip.MustParseAddrPort("[::]:0")},
		"534c534d 01 02 02 01  00000000000000000000000000000000 0000 000000000000  ff",
	}, {
		greeting{greetReject, verbs.ConnParams{Private: []byte{}}, netip.MustParseAddrPort("[::]:0")},
		"534c534d 01 03 00 00",
	}} {
		wire := fromHex(t, tc.wire, 88)
		if got := tc.g.encode(); !bytes.Equal(got, wire) {
			t.Errorf("%+v:\n got %x\nwant %x", tc.g, got, wire)
		}
		if got, err := parseGreeting(wire); err != nil || !reflect.DeepEqual(got, tc.g) {
			t.Errorf("%x parses as %+v, %v; want %+v", wire, got, err, tc.g)
		}
	}
}

func TestGoldenSegment(t *testing.T) {
	segment := make([]byte, segmentSize)
	c := controlOf(segment, 1)
	c.released.store(0x01020304)
	c.posted.store(0x05060708)
	c.armed.store(1)
	c.starved.store(2)
	c.refused.store(10)
	checkBytes(t, "positions", segment[512:], "04030201 08070605")
	checkBytes(t, "flags", segment[512+128:], "01000000 02000000 0a000000")
	for ring, want := range []uint64{0x10000, 0x210000} {
		if off := verbs.Address(ringOf(segment, ring)) - verbs.Address(segment); off != want {
			t.Errorf("ring %d is at %#x, want %#x", ring, off, want)
		}
	}
	if len(segment) != 0x410000 || unsafe.Sizeof(*c) > controlSize {
		t.Errorf("a segment has %#x bytes and a control block %d", len(segment), unsafe.Sizeof(*c))
	}
}

func TestGoldenRecords(t *testing.T) {
	const records = `
		05000001 00000000 68656c6c6f000000
		10000002 00000000 0807060504030201 0d0c0b0a 02010000 0000000000000000
		09000003 00000000 010203040506070809 000000000000000000000000000000
		00000000`
	a, b := heapPair(roomy)
	postRecvs(t, b, 1, 8)
	target := register(t, make([]byte, 0x102), verbs.LocalWrite)
	must(t, a.Post(nil, []verbs.SendWR{
		{Op: verbs.OpSendInline, Buf: []byte("hel"), Tail: []byte("lo")},
		{Op: verbs.OpRead, RemoteAddr: 0x0102030405060708, RemoteKey: 0x0a0b0c0d, Buf: target.Mem, Region: target},
	}))
	a.out.put(recordData, []byte{1, 2, 3, 4, 5, 6, 7, 8, 9}, nil)
	checkBytes(t, "records", a.out.mem, records)

	c := consumer{mem: fromHex(t, records, ringSize)}
	for _, want := range []struct {
		kind recordKind
		size int
	}{{recordSend, 5}, {recordRead, 16}, {recordData, 9}, {recordNone, 0}} {
		kind, body, _, err := c.get()
		if kind != want.kind || len(body) != want.size || err != nil {
			t.Fatalf("got a record of kind %d and %d bytes (%v), want %+v", kind, len(body), err, want)
		}
		if kind == recordRead {
			must(t, b.takeRequest(body))
			if got := b.serving.Pop(); got != (readRequest{0x0102030405060708, 0x0a0b0c0d, 0x102}) {
				t.Errorf("the READ parses as %#x", got)
			}
		}
	}
}

func TestGoldenWrap(t *testing.T) {
	const last = ringSize - recordAlign
	p := producer{mem: make([]byte, ringSize), ctl: new(control), budget: new(budget), head: last, released: last}
	p.put(recordSend, []byte{0xaa}, nil)
	checkBytes(t, "the end of the ring", p.mem[last:], "00000004")
	checkBytes(t, "the start of the ring", p.mem, "01000001 00000000 aa")
}
