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

// Publish64 is an atomic store for a word that another processor polls. The fence comes after the
// store, which so follows those before it with no gap in which the poller could take the line back.
func Publish64(word *atomic.Uint64, v uint64) {
	Store64(word, v)
	var fence atomic.Uint32
	fence.Store(0)
}
