// Package bulk copies into memory that another processor or a device has last read.
//
// On AMD's processors the built-in copy fetches each line of the target before it overwrites
// that. The string instruction does not, which makes it three times as fast between two caches.
package bulk

// Min is the size from which that pays.
const Min = 4 << 10

// Copy is the built-in copy, for slices that do not overlap.
func Copy(dst, src []byte) int {
	if len(src) < Min {
		return copy(dst, src)
	}
	return copyLong(dst, src)
}
