// Package ring is the fast path between two processes of one Linux host: a byte ring in shared
// memory for each direction, and a Unix socket that wakes a sleeper and shows the peer's end.
//
// The peer can write anything to the memory at any time. So each word of it is loaded once, and
// checked before it is used.
package ring

import "go.uber.org/atomic"

// resident counts the memory that the rings which this process writes may have touched.
var resident atomic.Int64

// Bytes returns that count.
func Bytes() int64 { return resident.Load() }
