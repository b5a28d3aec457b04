package tie

import "net/netip"

// A Note is the payload of a frame on a fast path that the stream has not moved to yet.
type Note []byte

// The kinds of Note, which are their first byte.
const (
	noteConnected = iota + 1
	noteUntied
	noteHeld
	noteProof
	noteProbe
)

// Connected says that the dialer's TCP connection is up.
func Connected() Note { return Note{noteConnected} }

// Untied says that the dialer goes on without one.
func Untied() Note { return Note{noteUntied} }

// Held says that the listener holds the socket between these addresses.
func Held(dialer, listener netip.AddrPort) Note {
	return AppendAddr(AppendAddr(Note{noteHeld}, dialer), listener)
}

// Proved answers the secret.
func Proved(proof Digest) Note { return append(Note{noteProof}, proof[:]...) }

// Probe tries a path with a frame of size bytes. Its answer is another.
func Probe(size int) Note { return append(Note{noteProbe}, make([]byte, size-1)...) }

// IsProbe reports whether the note is one.
func (n Note) IsProbe() bool { return len(n) > 0 && n[0] == noteProbe }
