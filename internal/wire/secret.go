package wire

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
)

// A Secret is known to the two ends of one TCP connection. Showing that one knows it is what
// lets a fast path join that connection.
type Secret [16]byte

// NewSecret returns a random one.
func NewSecret() (s Secret) {
	_, _ = rand.Read(s[:]) // which never fails
	return s
}

// A Digest is a hash of a Secret, or a MAC under one.
type Digest [16]byte

// Equal compares in constant time.
func (d Digest) Equal(other Digest) bool { return hmac.Equal(d[:], other[:]) }

// An ID names a connection to its listener.
type ID [8]byte

// ID and Marker are separate parts of one hash, because anyone may learn the first.
func (s Secret) ID() ID {
	sum := sha256.Sum256(s[:])
	return ID(sum[:])
}

// Marker returns the bytes with which a listener ends the raw part of its output.
func (s Secret) Marker() Digest {
	sum := sha256.Sum256(s[:])
	return Digest(sum[16:])
}

// A Role is the end that gives a proof.
type Role byte

// The roles.
const (
	Dialer   Role = 'D'
	Listener Role = 'L'
)

// Proof shows that an end of the fast path between these addresses knows the secret. A
// process that relays it has other addresses, and one that replays it an old epoch.
func (s Secret) Proof(by Role, epoch uint32, dialer, listener netip.AddrPort) Digest {
	mac := hmac.New(sha256.New, s[:])
	mac.Write(AppendAddr(AppendAddr(binary.LittleEndian.AppendUint32([]byte{byte(by)}, epoch), dialer), listener))
	return Digest(mac.Sum(nil))
}
