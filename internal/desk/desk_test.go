package desk

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/wire"
)

var sample = Request{
	Verb: Join, Messages: true,
	Dialer: netip.MustParseAddrPort("192.0.2.1:4660"), Listener: netip.MustParseAddrPort("[2001:db8::2]:80"),
	Secret: wire.Secret{0xaa}, ID: wire.ID{0xbb}, Proof: wire.Digest{0xcc},
}

func TestGoldenRequest(t *testing.T) {
	want := "0301" + "00000000000000000000ffffc0000201" + "3412" + "20010db8000000000000000000000002" + "5000" +
		"aa" + strings.Repeat("00", 15) + "bb" + strings.Repeat("00", 7) + "cc" + strings.Repeat("00", 15)
	b := sample.encode()
	if hex.EncodeToString(b) != want {
		t.Fatalf("encoded %x, want %s", b, want)
	}
	if got := parseRequest((*[requestSize]byte)(b)); got != sample {
		t.Errorf("parsed %+v", got)
	}
	if Find != 1 || Introduce != 2 || Nudge != 4 {
		t.Error("a verb has changed its number")
	}
}

func FuzzRequest(f *testing.F) {
	f.Add(sample.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		var message [requestSize]byte
		copy(message[:], b)
		r := parseRequest(&message)
		if again := parseRequest((*[requestSize]byte)(r.encode())); again != r {
			t.Fatalf("%+v came back as %+v", r, again)
		}
	})
}
