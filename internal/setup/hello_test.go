package setup

import (
	"encoding/hex"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/internal/wire"
)

var (
	params       = link.Params{RecvDepth: 16, ReadDepth: 4, SmallSize: 2 << 10, LargeSize: 68 << 10}
	announcement = hello{wire.Version, 0, Offer{Link: params, Claim: Claim{Port: 0x1234, SidePort: 0x5678}}}
	join         = hello{wire.Version, 0, Offer{Link: params, MTU: 4096, Claim: Claim{ID: wire.ID{1, 2, 3, 4, 5, 6, 7, 8}, Epoch: 9, Proof: wire.Digest{0xbb}}}}
)

func TestGoldenHello(t *testing.T) {
	const start, sizes = "534c4345" + "340202", "00080000" + "00100100"
	zeros := func(n int) string { return strings.Repeat("00", n) }
	for want, h := range map[string]hello{
		start + "00" + "10040000" + sizes + "34127856" + zeros(28):                                          announcement,
		start + "00" + "10041000" + sizes + "00000000" + "0102030405060708" + "09000000" + "bb" + zeros(15): join,
		start + "06" + "00000400" + zeros(40):                                                               {wire.Version, refusedMTU, Offer{MTU: 1024}},
		start + "07" + zeros(44):                                                                            {version: wire.Version, refusal: Expected},
		start + "0e" + zeros(44):                                                                            {version: wire.Version, refusal: NoGreetings},
	} {
		b := h.encode()
		if hex.EncodeToString(b) != want || len(b) > verbs.MaxPrivateSize {
			t.Errorf("encoded %x, want %s", b, want)
		}
		// InfiniBand pads private data with zeros.
		if got, err := parseHello(append(b, make([]byte, 168)...)); err != nil || got != h {
			t.Errorf("parsed %+v, %v, want %+v", got, err, h)
		}
	}
}

func TestOtherVersionsAreToldToUpgrade(t *testing.T) {
	for _, b := range []string{"SLCE\x1c\x01\x01\x00", "SLCE\xff\x07\x07\x00" + strings.Repeat("\xff", 48)} {
		h, err := parseHello([]byte(b))
		if err != nil {
			t.Fatal(err)
		}
		if why, err := h.check(); why != refusedVersion || !strings.Contains(err.Error(), "upgrade") {
			t.Errorf("the request %q: %v, %v", b, why, err)
		}
		if err := rejection([]byte(b), nil, join.Offer); !errors.Is(err, refusedVersion) {
			t.Errorf("the rejection %q: %v", b, err)
		}
	}
}

func TestEveryRefusalReachesTheDialerWithAReason(t *testing.T) {
	for r := refusedInvalid; r < 200; r++ {
		err := rejection(r.encode(1024), nil, join.Offer)
		if !errors.Is(err, syscall.ECONNREFUSED) || !errors.Is(err, ErrRefusedBySluice) || r != refusedMTU && !errors.Is(err, r) || r.Error() == "" {
			t.Errorf("refusal %d gave %v", uint8(r), err)
		}
	}
}

func TestQueuesThatCannotWorkAreRefused(t *testing.T) {
	for _, p := range []link.Params{
		{RecvDepth: link.MinRecvDepth - 1, SmallSize: 2048, LargeSize: 2048},
		{RecvDepth: link.MaxDepth + 1, SmallSize: 2048, LargeSize: 2048},
		{RecvDepth: 16, SmallSize: link.HeaderSize, LargeSize: 2048},
		{RecvDepth: 16, SmallSize: 2048, LargeSize: 2047},
	} {
		if why, err := (hello{wire.Version, 0, Offer{Link: p}}).check(); why != refusedInvalid || err == nil {
			t.Errorf("%+v: %v, %v", p, why, err)
		}
	}
}

func FuzzHello(f *testing.F) {
	f.Add(announcement.encode())
	f.Add(join.encode())
	f.Add(join.encode()[:helloSize-1])
	f.Add(refusedMTU.encode(1024))
	f.Add([]byte("GET / HTTP/1.1\r\nHost: example.com\r\n\r\n"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if err := rejection(b, errForeign, join.Offer); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("rejection gave %v", err)
		}
		h, err := parseHello(b)
		if err != nil {
			return
		}
		if again, err := parseHello(h.encode()); h.version == wire.Version && (err != nil || again != h) {
			t.Fatalf("%+v came back as %+v, %v", h, again, err)
		}
		if _, err := h.check(); err == nil && (h.Link.SmallSize <= link.HeaderSize || h.Link.RecvDepth > link.MaxDepth) {
			t.Fatalf("%+v was accepted", h)
		}
	})
}
