package tie

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

var (
	secret = Secret{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
	v4, v6 = netip.MustParseAddrPort("192.0.2.1:4660"), netip.MustParseAddrPort("[2001:db8::2]:443")
	frame  = Frame{Kind: Will, Flags: 0x0130, Window: 0x04030201, Epoch: 7, Offset: 0x0807060504030201, Payload: []byte("hi")}
	offer  = Offer{secret, []netip.AddrPort{v4}, []netip.AddrPort{v6, v4}}
)

const (
	v4Hex, v6Hex = "00000000000000000000ffffc00002013412", "20010db8000000000000000000000002bb01"
	frameHex     = "02 00 3001 02000000 0102030405060708 01020304 07000000 6869"
	offerHex     = "534c5521 01 01 02 00 000102030405060708090a0b0c0d0e0f" + v4Hex + v6Hex + v4Hex
)

func unhex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

// The digests were computed with Python's hashlib and hmac.
func TestGoldenVectors(t *testing.T) {
	var greeted, chosen, confirmed bytes.Buffer
	if err := errors.Join(WriteGreeting(&greeted), WriteChoice(&chosen, Dialer, 0x0102), WriteChoice(&confirmed, Listener, 0)); err != nil {
		t.Fatal(err)
	}
	encode := frame.Append // inlined on a global, it trips the compiler for s390x
	hash, id := secret.Hash(), secret.ID()
	byDialer, byListener := secret.Proof(Dialer, 7, v4, v6), secret.Proof(Listener, 7, v4, v6)
	for _, v := range []struct {
		name string
		got  []byte
		want string
	}{
		{"frame", encode(nil), frameHex},
		{"kinds", []byte{byte(Data), byte(Will), byte(Left), byte(Moved), byte(Addresses), byte(Ping), byte(Pong)}, "01020304050607"},
		{"addresses", AppendAddrs(nil, []netip.AddrPort{v4, netip.AddrPortFrom(v6.Addr().WithZone("eth0"), 443)}), v4Hex + v6Hex},
		{"greeting", greeted.Bytes(), "534c553f 01000000 0d0a0d0a"},
		{"offer", offer.Append(nil), offerHex},
		{"choice", chosen.Bytes(), "534c553f 02010000"},
		{"confirmation", confirmed.Bytes(), "534c5521 00000000"},
		{"hash", hash[:], "be45cb2605bf36bebde684841a28f0fd"},
		{"id", id[:], "be45cb2605bf36be"},
		{"dialer's proof", byDialer[:], "36a4944ec20eb8961c0dcbf2099d6e2b"},
		{"listener's proof", byListener[:], "d572e98b83b998adbf2f579944fb9fcc"},
		{"notes", slices.Concat(Connected(), Untied(), Held(v4, v6), Proved(Digest(secret)), Probe(3)), "01 02 03" + v4Hex + v6Hex + "04 000102030405060708090a0b0c0d0e0f 050000"},
	} {
		if !bytes.Equal(v.got, unhex(t, v.want)) {
			t.Errorf("the %s is %x, want %s", v.name, v.got, v.want)
		}
	}
	if got, size, err := Parse(unhex(t, frameHex+"ff")); err != nil || size != HeaderSize+2 || !reflect.DeepEqual(got, frame) {
		t.Errorf("parsed %+v, of %d bytes, and %v", got, size, err)
	}
	if got, err := ReadOffer(iotest.OneByteReader(bytes.NewReader(unhex(t, offerHex)))); err != nil || !reflect.DeepEqual(got, offer) {
		t.Errorf("read %+v and %v", got, err)
	}
}

func TestForeignPeerIsKnownByItsFirstWrongByte(t *testing.T) {
	for _, start := range []string{"H", "SSH", greeting} {
		_, err := ReadOffer(io.MultiReader(strings.NewReader(start), iotest.ErrReader(io.ErrNoProgress)))
		if !errors.Is(err, ErrForeign) || errors.Is(err, io.ErrNoProgress) {
			t.Errorf("%q gave %v", start, err)
		}
	}
}

func FuzzFrame(f *testing.F) {
	f.Add(unhex(f, frameHex), uint64(0x0807060504030202))
	f.Add(unhex(f, frameHex)[:HeaderSize+1], uint64(0))
	f.Add(bytes.Repeat([]byte{0xff}, HeaderSize), uint64(0))
	f.Fuzz(func(t *testing.T, b []byte, arrived uint64) {
		got, size, err := Parse(b)
		if size == 0 {
			if err == nil && len(b) >= HeaderSize+MaxPayload {
				t.Fatal("it waits for more than the largest frame")
			}
			return
		}
		if again := got.Append(nil); err != nil || again[0] != b[0] || !bytes.Equal(again[2:], b[2:size]) {
			t.Fatalf("%x was parsed as %x, with %v", b[:size], again, err)
		}
		news, joins := News(got.Offset, got.Payload, arrived)
		if joins != (got.Offset <= arrived) || len(news) > 0 && got.Offset+uint64(len(got.Payload)-len(news)) != arrived {
			t.Fatalf("after %d bytes, the news of %+v are %q", arrived, got, news)
		}
	})
}

func FuzzAddrs(f *testing.F) {
	f.Add(unhex(f, v4Hex+v6Hex+"00"))
	f.Add(bytes.Repeat(unhex(f, v6Hex), MaxAddrs+1))
	f.Fuzz(func(t *testing.T, b []byte) {
		addrs := ParseAddrs(b)
		if len(addrs) != min(len(b)/AddrSize, MaxAddrs) || !bytes.HasPrefix(b, AppendAddrs(nil, addrs)) {
			t.Fatalf("%x was parsed as %v", b, addrs)
		}
	})
}

func FuzzUpgrade(f *testing.F) {
	f.Add(unhex(f, offerHex+"ff"))
	f.Add(unhex(f, offerHex)[:30])
	f.Add(append(unhex(f, "534c5521 01 09 09 00"), make([]byte, 400)...))
	f.Add([]byte(greeting))
	f.Fuzz(func(t *testing.T, b []byte) {
		r := bytes.NewReader(b)
		if got, err := ReadOffer(r); err == nil {
			again, err := ReadOffer(bytes.NewReader(got.Append(nil)))
			if err != nil || !reflect.DeepEqual(got, again) || len(b)-r.Len() != offerHeadSize+(int(b[5])+int(b[6]))*AddrSize {
				t.Fatalf("%+v became %+v, with %v and %d bytes left", got, again, err, r.Len())
			}
		}
		byDialer := bytes.HasPrefix(b, []byte(dialerMagic))
		if err := ReadGreeting(bytes.NewReader(b)); (err == nil) != (byDialer && len(b) >= len(greeting)) {
			t.Fatalf("as a greeting, %q gave %v", b, err)
		}
		var again bytes.Buffer
		epoch, err := ReadChoice(bytes.NewReader(b), Dialer)
		_ = WriteChoice(&again, Dialer, epoch)
		if (err == nil) != bytes.HasPrefix(b, again.Bytes()) {
			t.Fatalf("as a choice, %q gave %d and %v", b, epoch, err)
		}
	})
}
