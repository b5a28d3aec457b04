package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
)

var (
	secret   = Secret{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
	dialer   = netip.MustParseAddrPort("192.0.2.1:4660")
	listener = netip.MustParseAddrPort("[2001:db8::2]:80")
	offer    = Offer{Early: true, Host: [8]byte{1, 2, 3, 4, 5, 6, 7, 8}, Port: 0x1122, Slot: 3, RDMA: []netip.AddrPort{dialer, listener}}
)

const (
	secretHex   = "000102030405060708090a0b0c0d0e0f"
	dialerHex   = "00000000000000000000ffffc0000201" + "3412"
	listenerHex = "20010db8000000000000000000000002" + "5000"
)

func wantHex(t *testing.T, what string, got []byte, want string) {
	t.Helper()
	if hex.EncodeToString(got) != want {
		t.Errorf("%s is %x, want %s", what, got, want)
	}
}

func TestGoldenRecords(t *testing.T) {
	for want, h := range map[string]Header{
		"01" + "030201" + "0807060504030201": {Data, 0x010203, 0x0102030405060708},
		"02" + "000000" + "0000000001000000": {Moved, 0, 1 << 32},
		"03" + "000000" + "0000000000000000": {Kind: Beat},
		"04" + "000000" + "0000000000000000": {Kind: Ask},
		"05" + "0c0000" + "0000000000000000": {Kind: Offered, Size: 12},
		"06" + "010000" + "0200000000000000": {Replay, 1, 2},
	} {
		b := h.Append(nil)
		wantHex(t, "a header", b, want)
		if got, err := ParseHeader(b); got != h || err != nil {
			t.Errorf("%s parsed as %+v, %v", want, got, err)
		}
	}
}

func TestGoldenGreeting(t *testing.T) {
	g := Greeting{Messages: true, Secret: secret}
	b := g.Append(nil)
	wantHex(t, "the greeting", b, "534c553f"+"02010000"+"0d0a0d0a"+secretHex)
	if got, size, err := ParseGreeting(append(b, "more"...)); got != g || size != len(b) || err != nil {
		t.Errorf("parsed %+v of %d bytes, %v", got, size, err)
	}
	wantHex(t, "the refusal", Refusal(), "534c5521"+"02"+strings.Repeat("00", 19))
}

func TestGoldenOffer(t *testing.T) {
	for want, o := range map[string]Offer{
		"0203" + "2211" + "0102030405060708" + dialerHex + listenerHex: offer,
		"0100" + "0000" + "0000000000000000":                           {Closed: true},
	} {
		b := o.Append(nil)
		wantHex(t, "an offer", b, want)
		if got, err := ParseOffer(b); !reflect.DeepEqual(got, o) || err != nil {
			t.Errorf("%s parsed as %+v, %v", want, got, err)
		}
	}
}

func TestGoldenSecret(t *testing.T) {
	id, marker := secret.ID(), secret.Marker()
	byDialer, byListener := secret.Proof(Dialer, 0x01020304, dialer, listener), secret.Proof(Listener, 0x01020304, dialer, listener)
	wantHex(t, "the ID", id[:], "be45cb2605bf36be")
	wantHex(t, "the marker", marker[:], "43c69850a3dce5fedba69928ee3a8991")
	wantHex(t, "the dialer's proof", byDialer[:], "76c45d25d32ca02838212516ae88f788")
	wantHex(t, "the listener's proof", byListener[:], "b1eab57e69dabdd3d73cc8ef68369087")
}

func TestHeadersThatAreRefused(t *testing.T) {
	for _, h := range []Header{
		{}, {Kind: 0xff}, {Kind: Moved, Size: 1}, {Kind: Beat, Size: 1}, {Kind: Ask, Size: 1},
		{Kind: Offered, Size: MaxOfferSize + 1}, {Kind: Data, Offset: 1<<63 + 1},
	} {
		if _, err := ParseHeader(h.Append(nil)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%+v gave %v", h, err)
		}
	}
}

func TestPlainClientIsKnownByItsFirstWrongByte(t *testing.T) {
	b := Greeting{Secret: secret}.Append(nil)
	for n := range len(b) {
		if _, size, err := ParseGreeting(b[:n]); size != 0 || err != nil {
			t.Errorf("the first %d bytes gave a size of %d, and %v", n, size, err)
		}
	}
	for n := range len(DialerMagic) {
		if _, _, err := ParseGreeting(append(b[:n:n], 'x')); !errors.Is(err, ErrNoGreeting) {
			t.Errorf("a wrong byte at %d gave %v", n, err)
		}
	}
	if _, _, err := ParseGreeting([]byte(DialerMagic + "\x01")); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("another version gave %v", err)
	}
}

func TestCheckAnswer(t *testing.T) {
	for start, want := range map[string]string{
		"": "", "SLU!": "", "220 ready": "",
		string(Greeting{}.Append(nil)): "does not listen",
		"SLU!\x09":                     "version 9",
		string(Refusal()):              "package cm",
	} {
		err := CheckAnswer([]byte(start))
		if (err == nil) != (want == "") || err != nil && (!errors.Is(err, syscall.ECONNREFUSED) || !strings.Contains(err.Error(), want)) {
			t.Errorf("%q gave %v, want %q", start, err, want)
		}
	}
}

func TestResetHidesATimeout(t *testing.T) {
	if err := Reset(os.ErrDeadlineExceeded); !errors.Is(err, syscall.ECONNRESET) || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestOfferOfManyAddressesFitsARecord(t *testing.T) {
	if b := (Offer{RDMA: slices.Repeat(offer.RDMA, MaxAddrs)}).Append(nil); len(b) != MaxOfferSize {
		t.Errorf("it has %d bytes, want %d", len(b), MaxOfferSize)
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(Header{Data, MaxData, 1 << 63}.Append(nil))
	f.Add(Header{Kind: Offered, Size: MaxOfferSize}.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		b = append(slices.Clip(b), make([]byte, HeaderSize)...)[:HeaderSize]
		h, err := ParseHeader(b)
		if err == nil && (!bytes.Equal(h.Append(nil), b) || h.Offset+uint64(h.Size) < h.Offset) {
			t.Fatalf("%x was taken for %+v", b, h)
		}
	})
}

func FuzzGreeting(f *testing.F) {
	f.Add(Greeting{true, secret}.Append(nil))
	f.Add(Refusal())
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if err := CheckAnswer(b); err != nil && !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("as an answer it gave %v", err)
		}
		g, size, err := ParseGreeting(b)
		if err == nil && (size == 0) != (len(b) < GreetingSize) {
			t.Fatalf("%d bytes gave a size of %d", len(b), size)
		}
		if again, _, _ := ParseGreeting(g.Append(nil)); again != g {
			t.Fatalf("%+v came back as %+v", g, again)
		}
	})
}

func FuzzOffer(f *testing.F) {
	f.Add(offer.Append(nil))
	f.Add(make([]byte, 2*MaxOfferSize))
	f.Add([]byte{1})
	f.Fuzz(func(t *testing.T, b []byte) {
		o, err := ParseOffer(b)
		if (err != nil) != (len(b) < offerHeadSize) {
			t.Fatalf("%d bytes gave %v", len(b), err)
		}
		if again, _ := ParseOffer(o.Append(nil)); !reflect.DeepEqual(again, o) {
			t.Fatalf("%+v came back as %+v", o, again)
		}
	})
}
