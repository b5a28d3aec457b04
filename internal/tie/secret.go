package tie

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
)

// A Secret is known to the two ends of one TCP connection, and never travels on a fast path.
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

// An ID names a tied connection to its listener.
type ID [8]byte

// Hash returns what a dialer announces before it shows the secret.
func (s Secret) Hash() Digest {
	sum := sha256.Sum256(s[:])
	return Digest(sum[:])
}

// ID returns the start of the Hash.
func (s Secret) ID() ID {
	hash := s.Hash()
	return ID(hash[:])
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
