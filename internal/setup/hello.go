package setup

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// An Offer is what one end says of itself.
type Offer struct {
	Link link.Params
	// MTU is that of a RoCE port, or zero if it is not said.
	MTU   int
	Claim Claim
}

// A Claim says which TCP connection a request is about. It is an announcement if Port is
// set, and otherwise a join.
type Claim struct {
	// Port is the dialer's port of a TCP connection that is still raw, and SidePort the one from
	// which it is about to call, to be introduced. Such a request is always refused.
	Port, SidePort uint16
	// ID names a connection that has a secret, and Proof shows that the sender knows that.
	ID    wire.ID
	Epoch uint32
	Proof wire.Digest
}

// A hello is the private data of a request, an acceptance or a rejection.
// docs/protocol.md has the layout.
type hello struct {
	version uint8
	refusal Refusal
	Offer
}

const (
	magic     = "SLCE"
	helloSize = 52

	minFrameSize = 256
)

var errForeign = errors.New("the peer is not a Sluice peer; check the address and the port")

// encode gives the first eight bytes the meaning that they have in every version: the magic,
// the size, the version twice, and the refusal.
func (h hello) encode() []byte {
	le := binary.LittleEndian
	b := append([]byte(magic), helloSize, wire.Version, wire.Version, byte(h.refusal))
	b = append(b, byte(h.Link.RecvDepth), byte(h.Link.ReadDepth), byte(h.MTU/mtuUnit), 0)
	b = le.AppendUint32(le.AppendUint32(b, uint32(h.Link.SmallSize)), uint32(h.Link.LargeSize))
	b = le.AppendUint16(le.AppendUint16(b, h.Claim.Port), h.Claim.SidePort)
	b = le.AppendUint32(append(b, h.Claim.ID[:]...), h.Claim.Epoch)
	return append(b, h.Claim.Proof[:]...)
}

// parseHello ignores a fabric's padding. Of another version's hello it takes only the version.
func parseHello(b []byte) (hello, error) {
	if len(b) < 8 || string(b[:4]) != magic || b[5] == wire.Version && len(b) < helloSize {
		return hello{}, errForeign
	}
	if b[5] != wire.Version {
		return hello{version: b[5], refusal: refusedVersion}, nil
	}
	le := binary.LittleEndian
	size := func(b []byte) int { return int(min(le.Uint32(b), 1<<30)) }
	return hello{b[5], Refusal(b[7]), Offer{
		Link:  link.Params{RecvDepth: int(b[8]), ReadDepth: int(b[9]), SmallSize: size(b[12:]), LargeSize: size(b[16:])},
		MTU:   int(b[10]) * mtuUnit,
		Claim: Claim{le.Uint16(b[20:]), le.Uint16(b[22:]), wire.ID(b[24:]), le.Uint32(b[32:]), wire.Digest(b[36:])},
	}}, nil
}

// check says why no link can be made with the sender of h.
func (h hello) check() (Refusal, error) {
	if h.version != wire.Version {
		return refusedVersion, wire.VersionError(h.version)
	}
	if p := h.Link; p.RecvDepth < link.MinRecvDepth || p.RecvDepth > link.MaxDepth || p.SmallSize < minFrameSize || p.LargeSize < p.SmallSize {
		return refusedInvalid, fmt.Errorf("the peer's handshake is invalid: %d receives of %d or %d bytes", p.RecvDepth, p.SmallSize, p.LargeSize)
	}
	return 0, nil
}

// A Refusal is the reason in a rejection. The error of a Dial that was refused matches it.
type Refusal uint8

// The refusals. An Acceptor gives those that are exported.
const (
	refusedInvalid Refusal = iota + 1
	refusedVersion
	refusedMemory
	refusedDevice
	refusedClosing
	refusedMTU
	// Expected answers an announcement: the listener has the connection, and expects the call.
	Expected
	Unknown
	Busy
	Unwilling
	Short
	OtherKind
	OtherUser
	NoGreetings
)

var refusals = [...]string{
	refusedInvalid: "the listener found the handshake invalid",
	refusedVersion: "the listener speaks another version of Sluice's protocol; upgrade the older one",
	refusedMemory:  "the listener has no registered memory left; raise its RLIMIT_MEMLOCK (ulimit -l) or its pool's limit",
	refusedDevice:  "the listener could not set up a queue pair; it may be out of descriptors, or its device may have failed",
	refusedClosing: "the listener is closing",
	refusedMTU:     "the listener's MTU is smaller than the dialer's",
	Expected:       "the listener expects a call on TCP",
	Unknown:        `the listener does not have this TCP connection; behind NAT or a service address, use the network "sluice"`,
	Busy:           "the listener's end of the connection is not ready for a new path yet",
	Unwilling:      "the listener keeps the connection on TCP, since it has suspended the transport, or its program has taken the socket",
	Short:          "the listener is short of descriptors or memory; raise its limits",
	NoGreetings:    `the listener is not on the network "sluice"; use that on both ends, or dial "tcp"`,
	OtherKind:      "one end exchanges messages, and the other a byte stream; use package cm on both ends, or package conn",
	OtherUser:      "the listener cannot tell that the user who calls has the TCP socket; across user namespaces, use the network \"sluice\"",
}

func (r Refusal) Error() string {
	if r == 0 || int(r) >= len(refusals) {
		return fmt.Sprintf("the listener gave reason %d", uint8(r))
	}
	return refusals[r]
}

func (r Refusal) encode(mtu int) []byte { return hello{refusal: r, Offer: Offer{MTU: mtu}}.encode() }

// rejection explains a rejection with the given private data, to a dialer that offered own.
func rejection(private []byte, cause error, own Offer) error {
	if errors.Is(cause, verbs.ErrStale) {
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, cause)
	}
	h, err := parseHello(private)
	if err != nil {
		return fmt.Errorf("%w: %s", syscall.ECONNREFUSED, cause.Error())
	}
	var why error = h.refusal
	if h.refusal == refusedMTU {
		why = mtuError{own.MTU, h.MTU}
	}
	return fmt.Errorf("%w %w: %w", syscall.ECONNREFUSED, ErrRefusedBySluice, why)
}

// ErrRefusedBySluice is matched by a refusal that has a listener's own reason.
var ErrRefusedBySluice = errors.New("by Sluice")
