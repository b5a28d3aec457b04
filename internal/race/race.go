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
