package rpc

import (
	"bytes"
	"encoding/hex"
	"io"
	"net"
	"reflect"
	"strings"
	"testing"
)

// The vectors follow docs/protocol.md. A change to one needs a new version.

func unhex(t *testing.T, s string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	must(t, err)
	return b
}

func TestGoldenPreface(t *testing.T) {
	p := preface{featureRead | featureZstd, 0x10000, 0x400, 0x0302, 0x0102030405, 0x060708090a}
	want := unhex(t, "534c5250 09 02 0000 0d0a0d0a 00000100 00040000 02030000 0504030201000000 0a09080706000000")
	if got := p.encode(); !bytes.Equal(got, want) {
		t.Errorf("encoded %x, want %x", got, want)
	}
	if got, size, err := parsePreface(want); got != p || size != len(want) || err != nil {
		t.Errorf("parsed %+v, %d, %v", got, size, err)
	}
	if featureChecksum != 2 || featureSnappy != 4 || streamWindow != 256<<10 || costOfMessage(3, 64<<10) != 67+64<<10 || costOfMessage(3, 64<<10+1) != 67 {
		t.Error("a feature or the flow control has changed")
	}
}

func TestGoldenFrames(t *testing.T) {
	const id, idHex = 0x0807060504030201, " 0102030405060708 "
	none := []byte{}
	call := message{0x3b9aca00, 2, 0xa1a2a3a4, []byte("get"), appendMetadata(nil, Metadata{"k": "vv"}), []byte("H"), []byte("hi")}
	deferred := message{0, 0x0100000002, 0, none, none, []byte("H"), none}
	refusal := message{uint64(Unimplemented), 0, 0, []byte("no"), none, none, none}
	pull := pullRequest{9, 0x0100000002, 0x100000, true}
	data := chunk{0x300, 0xa1a2a3a4, true, []byte("zz")}
	dataHead := data.head()
	exposed := offer{id: 5, addr: 0x7f0102030405, key: 0xb1b2b3b4, sum: 0xa1a2a3a4, size: 0x4000, epoch: 7}
	small := message{0, 2, 0xa1a2a3a4, none, none, []byte("H"), []byte("hi")}
	large := message{3 | messageSource, 0x10001, 0, none, none, none, none}
	status := statusMessage(&Error{Code: NotFound, Message: "no", Details: "D"}, 1<<10)
	asStreamMessage := func(f frame) (any, error) {
		var m message
		err := m.parseInStream(f, 1<<10)
		return m, err
	}
	asMessage := func(f frame) (any, error) {
		var m message
		err := m.parse(f, 1<<10)
		return m, err
	}
	for _, v := range []struct {
		name    string
		encoded []byte
		hex     string
		parse   func(frame) (any, error)
		value   any
	}{
		{"call", rawMessage(kindCall, 0, id, call), "31000000 01 00 0000" + idHex +
			"00ca9a3b00000000 0200000000000000 a4a3a2a1 03000000 0b000000 01000000 676574 01000000 6b 02000000 7676 48 6869", asMessage, call},
		{"deferred reply", rawMessage(kindReply, flagDeferred, id, deferred), "21000000 02 01 0000" + idHex +
			"0000000000000000 0200000001000000 00000000 00000000 00000000 01000000 48", asMessage, deferred},
		{"refusal", rawMessage(kindReply, flagNotRun, id, refusal), "22000000 02 08 0000" + idHex +
			"0c00000000000000 0000000000000000 00000000 02000000 00000000 00000000 6e6f", asMessage, refusal},
		{"end", appendFrame(nil, kindEnd, flagExpired, id), "00000000 03 20 0000" + idHex, nil, nil},
		{"pull", appendFrame(nil, kindPull, flagMayRead, id, pull.encode()), "18000000 04 04 0000" + idHex +
			"0900000000000000 0200000001000000 0000100000000000", func(f frame) (any, error) { return parsePull(f) }, pull},
		{"data", appendFrame(nil, kindData, data.flags(), id, dataHead[:], data.bytes), "0a000000 05 02 0000" + idHex +
			"00030000 a4a3a2a1 7a7a", func(f frame) (any, error) { return parseData(f) }, data},
		{"bytes", appendFrame(nil, kindBytes, 0, id, encodeCount(0x80000)), "04000000 0e 00 0000" + idHex + "00000800",
			func(f frame) (any, error) { return parseCount(f.payload, maxBytes) }, 0x80000},
		{"fault", appendFrame(nil, kindData, flagFault, id), "00000000 05 0002 00" + idHex, nil, nil},
		{"pushed reply", rawMessage(kindReply, flagDeferred|flagPushed|flagPrompt, id, deferred), "21000000 02 8101 00" + idHex +
			"0000000000000000 0200000001000000 00000000 00000000 00000000 01000000 48", asMessage, deferred},
		{"expose", appendFrame(nil, kindExpose, 0, id, exposed.encode()), "20000000 06 00 0000" + idHex +
			"0500000000000000 05040302017f0000 b4b3b2b1 00400000 a4a3a2a1 07000000", func(f frame) (any, error) { return parseOffer(f.payload) }, exposed},
		{"release", appendFrame(nil, kindRelease, flagRead, id), "00000000 07 10 0000" + idHex, nil, nil},
		{"open", rawMessage(kindCall, flagStream, id, message{name: []byte("w")}), "21000000 01 40 0000" + idHex +
			"0000000000000000 0000000000000000 00000000 01000000 00000000 00000000 77", nil, nil},
		{"message", rawMessage(kindMessage, 0, id, small), "23000000 0a 00 0000" + idHex +
			"0000000000000000 0200000000000000 a4a3a2a1 00000000 00000000 01000000 48 6869", asStreamMessage, small},
		{"deferred message", rawMessage(kindMessage, flagDeferred, id, large), "20000000 0a 01 0000" + idHex +
			"0300000000000080 0100010000000000 00000000 00000000 00000000 00000000", asStreamMessage, large},
		{"credit", appendFrame(nil, kindCredit, 0, id, encodeCount(0x10040)), "04000000 0b 00 0000" + idHex + "40000100",
			func(f frame) (any, error) { return parseCount(f.payload, streamWindow) }, 0x10040},
		{"taken", appendFrame(nil, kindTaken, 0, id), "00000000 0c 00 0000" + idHex, nil, nil},
		{"close send", appendFrame(nil, kindCloseSend, 0, id), "00000000 0d 00 0000" + idHex, nil, nil},
		{"credentials", appendFrame(nil, kindHello, 0, id, appendMetadata(nil, Metadata{"k": "vv"})), "0b000000 09 00 0000" + idHex +
			"01000000 6b 02000000 7676", func(f frame) (any, error) { return parseMetadata(f.payload) }, Metadata{"k": "vv"}},
		{"status with details", rawMessage(kindReply, 0, id, status), "23000000 02 00 0000" + idHex +
			"0500000000000000 0000000000000000 00000000 02000000 00000000 01000000 6e6f 44", nil, nil},
		{"refused connection", rawMessage(kindHello, 0, id, status), "23000000 09 00 0000" + idHex +
			"0500000000000000 0000000000000000 00000000 02000000 00000000 01000000 6e6f 44", nil, nil},
		{"go away", appendFrame(nil, kindGoAway, 0, id), "00000000 08 00 0000" + idHex, nil, nil},
	} {
		want := unhex(t, v.hex)
		if !bytes.Equal(v.encoded, want) {
			t.Errorf("%s: encoded %x, want %x", v.name, v.encoded, want)
		}
		var f frame
		size, err := f.parse(want, 1<<10)
		if err != nil || size != len(want) || f.id != id || byte(f.kind) != want[4] || uint16(f.flags) != le.Uint16(want[5:]) {
			t.Errorf("%s: parsed %+v, %d, %v", v.name, f, size, err)
		} else if v.parse != nil {
			if got, err := v.parse(f); err != nil || !reflect.DeepEqual(got, v.value) {
				t.Errorf("%s: parsed %+v, %v; want %+v", v.name, got, err, v.value)
			}
		}
	}
}

func TestGoldenBodies(t *testing.T) {
	if got := (codec{checksum: true}).sum([]byte("123456789")); got != 0xe3069283 {
		t.Errorf("the checksum is %#x, which is not CRC32C's check value", got)
	}
	for compression, packed := range map[Compression]string{
		Snappy: "09 00 61 11 01",           // a literal, and a copy of 8 bytes
		Zstd:   "28b52ffd 20 09 4b0000 61", // one block that repeats a byte
	} {
		dst := make([]byte, 9)
		_, err := codec{compression: compression}.decodeInto([][]byte{dst}, chunk{size: 9, compressed: true, bytes: unhex(t, packed)})
		if err != nil || string(dst) != "aaaaaaaaa" {
			t.Errorf("codec %d gave %q, %v", compression, dst, err)
		}
	}
}

// The rest of another version's preface may be of any size, so neither end waits for it.
func TestUnlikeVersion(t *testing.T) {
	const theirs, want = magic + "\x00\x09", "the peer speaks version 9 of Sluice RPC, and this program version 2"
	var log logBook
	inBubble(t, ServerConfig{Config: log.config()}, func(t *testing.T, s *service) {
		peer := s.on.connect(t, "")
		defer peer.Close()
		_, err := io.WriteString(peer, theirs)
		must(t, err)
		answer, err := io.ReadAll(peer)
		must(t, err)
		if _, size, err := parsePreface(answer); size != len(answer) || size == 0 || err != nil {
			t.Errorf("the server answered %x, want only its preface", answer)
		}
		elapse(0)
		log.want(t, 1, want)

		own, peer := net.Pipe()
		c := NewClient(own, nil)
		defer c.Close()
		go io.Copy(io.Discard, peer) //nolint:errcheck // it ends with the pipe
		_, err = io.WriteString(peer, theirs)
		must(t, err)
		wantError(t, roundTrip(patient(t), c, "echo", nil), Unavailable, notSent, want)
	})
}
