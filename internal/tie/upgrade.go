package tie

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
)

// On the network "sluice" the TCP connection starts with a greeting, an Offer, and a
// choice that the listener confirms. docs/protocol.md has the layouts.
const (
	upgradeVersion = 1
	// Each end has a magic of its own, so that a server that echoes is found out.
	dialerMagic, listenerMagic = "SLU?", "SLU!"
	// The line ends make a server of a text protocol answer, rather than wait.
	greeting = dialerMagic + "\x01\x00\x00\x00\r\n\r\n"
)

func (r Role) magic() string {
	if r == Dialer {
		return dialerMagic
	}
	return listenerMagic
}

// ErrForeign is matched by the error for a peer that does not upgrade.
var ErrForeign = errors.New(`the peer does not speak the network "sluice"; use it on both ends, or "tcp"`)

// WriteGreeting starts an upgrade.
func WriteGreeting(w io.Writer) error {
	_, err := io.WriteString(w, greeting)
	return err
}

// ReadGreeting takes one of any version, since the Offer says which the listener speaks.
func ReadGreeting(r io.Reader) error { return readMessage(r, Dialer, make([]byte, len(greeting))) }

// readMessage fills b, and gives up at the first byte that shows it to be something else.
func readMessage(r io.Reader, from Role, b []byte) error {
	magic := from.magic()
	for got := 0; got < len(b); {
		n, err := r.Read(b[got:])
		got += n
		if start := min(got, len(magic)); string(b[:start]) != magic[:start] {
			return fmt.Errorf("%w (it sent %q)", ErrForeign, b[:got])
		}
		if err != nil && got < len(b) {
			return fmt.Errorf("%w (%w)", ErrForeign, noEOF(err))
		}
	}
	return nil
}

func noEOF(err error) error {
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}

// An Offer is where a listener takes a fast path for one TCP connection.
type Offer struct {
	Secret Secret
	// SHM has at most one address.
	SHM, RDMA []netip.AddrPort
}

const offerHeadSize = 8 + len(Secret{})

// Append adds the offer to b.
func (o *Offer) Append(b []byte) []byte {
	shm, rdma := o.SHM[:min(len(o.SHM), 1)], o.RDMA[:min(len(o.RDMA), MaxAddrs)]
	b = append(append(b, listenerMagic...), upgradeVersion, byte(len(shm)), byte(len(rdma)), 0)
	return AppendAddrs(AppendAddrs(append(b, o.Secret[:]...), shm), rdma)
}

// ReadOffer reads one, and nothing after it.
func ReadOffer(r io.Reader) (o Offer, err error) {
	var head [offerHeadSize]byte
	if err := readMessage(r, Listener, head[:]); err != nil {
		return o, err
	}
	if head[4] != upgradeVersion {
		return o, fmt.Errorf("the listener speaks version %d of the network \"sluice\", and this program version %d; upgrade the older one", head[4], upgradeVersion)
	}
	shm := int(head[5]) * AddrSize
	addrs := make([]byte, shm+int(head[6])*AddrSize)
	if _, err := io.ReadFull(r, addrs); err != nil {
		return o, fmt.Errorf("the listener's offer was cut short: %w", noEOF(err))
	}
	return Offer{Secret(head[8:]), ParseAddrs(addrs[:min(shm, AddrSize)]), ParseAddrs(addrs[shm:])}, nil
}

// WriteChoice names the fast path to use by its epoch. Zero means plain TCP.
func WriteChoice(w io.Writer, by Role, epoch uint32) error {
	_, err := w.Write(binary.LittleEndian.AppendUint32([]byte(by.magic()), epoch))
	return err
}

// ReadChoice reads what WriteChoice wrote.
func ReadChoice(r io.Reader, from Role) (epoch uint32, err error) {
	var b [8]byte
	err = readMessage(r, from, b[:])
	return binary.LittleEndian.Uint32(b[4:]), err
}
