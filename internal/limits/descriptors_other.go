//go:build !unix

package limits

import "math"

// Descriptors returns how many the process may have open.
func Descriptors() int { return math.MaxInt32 }
