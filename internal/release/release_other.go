//go:build !amd64 || race

package release

import "sync/atomic"

// Store32 stores v after all that the caller has done.
func Store32(word *atomic.Uint32, v uint32) { word.Store(v) }

// Store64 is Store32 for 64 bits.
func Store64(word *atomic.Uint64, v uint64) { word.Store(v) }

// Publish64 is an atomic store for a word that another processor polls.
func Publish64(word *atomic.Uint64, v uint64) { word.Store(v) }
