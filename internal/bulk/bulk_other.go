//go:build !amd64 || race

package bulk

// The race detector sees only the built-in copy.
func copyLong(dst, src []byte) int { return copy(dst, src) }
