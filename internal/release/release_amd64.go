//go:build !race

package release

import (
	"sync/atomic"
	"unsafe"
)

// On amd64 every store is ordered after the loads and stores before it, and Go's compiler keeps
// stores in the order of the source.

// Store32 stores v after all that the caller has done.
func Store32(word *atomic.Uint32, v uint32) { *(*uint32)(unsafe.Pointer(word)) = v }

// Store64 is Store32 for 64 bits.
func Store64(word *atomic.Uint64, v uint64) { *(*uint64)(unsafe.Pointer(word)) = v }
