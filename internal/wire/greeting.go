package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
)

// Each end has a magic of its own, so that a server that echoes is found out. These, and
// the version that follows each, stay the same in every version.
const (
	DialerMagic   = "SLU?"
	ListenerMagic = "SLU!"

	// The line ends make a server of a text protocol answer, rather than wait.
	greetingEnd  = "\r\n\r\n"
	GreetingSize = 12 + len(Secret{})
	refusalSize  = 24
)

// A Greeting is the first bytes of a dialer on the network "sluice".
type Greeting struct {
	// Messages says that the dialer is package cm.
	Messages bool
	Secret   Secret
}

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}

// Append adds the greeting to b.
func (g Greeting) Append(b []byte) []byte {
	b = append(append(b, DialerMagic...), Version, flag(g.Messages), 0, 0)
	return append(append(b, greetingEnd...), g.Secret[:]...)
}

// ErrNoGreeting says that a client's first bytes are its program's own.
var ErrNoGreeting = errors.New("the client did not greet")

// ParseGreeting returns the greeting at the start of b and its size, which is zero if b is too
// short to tell.
func ParseGreeting(b []byte) (g Greeting, size int, err error) {
	switch start := b[:min(len(b), len(DialerMagic))]; {
	case string(start) != DialerMagic[:len(start)]:
		return g, 0, ErrNoGreeting
	case len(b) > len(start) && b[4] != Version:
		return g, 0, VersionError(b[4])
	case len(b) < GreetingSize:
		return g, 0, nil
	}
	return Greeting{b[5] != 0, Secret(b[12:])}, GreetingSize, nil
}

// VersionError is the error for a peer of another version.
func VersionError(peer byte) error {
	return fmt.Errorf("%w: the peer speaks version %d of Sluice's protocol, and this program version %d; upgrade the older one", syscall.ECONNREFUSED, peer, Version)
}

// ErrOtherKind is the error for a peer that uses the other of packages cm and conn.
var ErrOtherKind = fmt.Errorf("%w: one end exchanges messages, and the other a byte stream; use package cm on both ends, or package conn", syscall.ECONNREFUSED)

// Refusal returns a listener's answer to a greeting of another version or kind.
func Refusal() []byte {
	return append(append([]byte(ListenerMagic), Version), make([]byte, refusalSize-5)...)
}

// CheckAnswer says what is wrong with a server whose output starts with b, or returns nil.
func CheckAnswer(b []byte) error {
	switch {
	case len(b) <= len(ListenerMagic):
		return nil
	case bytes.HasPrefix(b, []byte(DialerMagic)):
		return fmt.Errorf(`%w: the server does not listen on the network "sluice"; use that on both ends, or with package conn dial "tcp"`, syscall.ECONNREFUSED)
	case !bytes.HasPrefix(b, []byte(ListenerMagic)):
		return nil
	case b[4] != Version:
		return VersionError(b[4])
	}
	return ErrOtherKind
}

// An Offer is where a listener takes fast paths.
type Offer struct {
	// Closed says that the listener has closed, so that its RDMA addresses are gone for good.
	Closed bool
	// Early says that the listener has not waited to learn its RDMA addresses.
	Early bool
	// Demands says that the listener holds the connection back until it has joined.
	Demands bool
	// Host stands for the listener's network namespace. Port and Slot name its desk there,
	// unless Port is zero.
	Host [8]byte
	Port uint16
	Slot uint8
	RDMA []netip.AddrPort
}

// Final reports false for an early offer with no address, where asking may bring some.
func (o Offer) Final() bool { return !o.Early || len(o.RDMA) > 0 }

const (
	offerHeadSize = 12
	// MaxOfferSize is the size of an Offer with MaxAddrs addresses.
	MaxOfferSize = offerHeadSize + MaxAddrs*AddrSize
)

// Append adds the offer to b.
func (o Offer) Append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint16(append(b, flag(o.Closed)|flag(o.Early)<<1|flag(o.Demands)<<2, o.Slot), o.Port)
	return AppendAddrs(append(b, o.Host[:]...), o.RDMA)
}

// ParseOffer undoes Append.
func ParseOffer(b []byte) (Offer, error) {
	if len(b) < offerHeadSize {
		return Offer{}, Violation("it sent an offer that is too short")
	}
	return Offer{b[0]&1 != 0, b[0]&2 != 0, b[0]&4 != 0, [8]byte(b[4:]), binary.LittleEndian.Uint16(b[2:]), b[1], ParseAddrs(b[offerHeadSize:])}, nil
}
