// Package race tells the race detector what it cannot see.
package race

import "sync/atomic"

// edge plays the part that a socket has for the detector, which takes a write to
// come before the peer's read. It must be on the Go heap, and not in mapped memory.
var edge atomic.Uint32

// Sending marks the caller's past as visible to whoever calls Received.
func Sending() {
	if Enabled {
		edge.Add(1)
	}
}

// Received is called after bytes have arrived.
func Received() {
	if Enabled {
		edge.Load()
	}
}

// Snapshot returns b, or under the detector a copy that it has not seen being made.
// It is for memory that is read as a device would, while its owner may be writing.
//
//go:norace
func Snapshot(b []byte) []byte {
	if !Enabled {
		return b
	}
	snapshot := make([]byte, len(b))
	for i := range b { //nolint:staticcheck // the built-in copy reports to the detector even here
		snapshot[i] = b[i]
	}
	return snapshot
}

// Place is the built-in copy, which the detector does not see. It is for memory that is written
// as a device would, while its owner may be reading.
//
//go:norace
func Place(dst, src []byte) int {
	if !Enabled {
		return copy(dst, src)
	}
	n := min(len(dst), len(src))
	for i := range n { // the built-in copy reports to the detector even here
		dst[i] = src[i]
	}
	return n
}
