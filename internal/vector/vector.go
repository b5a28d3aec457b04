// Package vector moves lists of the program's buffers through a connection with no copy between, and
// lets a call stop in the middle of that. The transfers of package rcqp and the bodies of package
// rpc both go this way wherever a device does not carry them.
package vector

import "github.com/sluice-rdma/sluice/internal/fault"

// Size returns the number of bytes in bufs.
func Size(bufs [][]byte) (n int64) {
	for _, b := range bufs {
		n += int64(len(b))
	}
	return n
}

// Skip drops the first n bytes of bufs, and any empty slices after them. It changes the list.
func Skip(bufs [][]byte, n int) [][]byte {
	for len(bufs) > 0 && n >= len(bufs[0]) {
		n -= len(bufs[0])
		bufs = bufs[1:]
	}
	if n > 0 {
		bufs[0] = bufs[0][n:]
	}
	return bufs
}

// Take appends the first n bytes of bufs to parts, or all if there are fewer, with no empty slice.
func Take(parts, bufs [][]byte, n int) [][]byte {
	for i := 0; i < len(bufs) && n > 0; i++ {
		if b := bufs[i][:min(len(bufs[i]), n)]; len(b) > 0 {
			parts, n = append(parts, b), n-len(b)
		}
	}
	return parts
}

// Range is like Take for n bytes from offset on, in a new list.
func Range(bufs [][]byte, offset, n int64) [][]byte {
	for len(bufs) > 0 && offset >= int64(len(bufs[0])) {
		offset, bufs = offset-int64(len(bufs[0])), bufs[1:]
	}
	count := 0
	for covered := -offset; count < len(bufs) && covered < n; count++ {
		covered += int64(len(bufs[count]))
	}
	parts := make([][]byte, 0, count)
	for _, b := range bufs[:count] {
		b = b[offset:][:min(n, int64(len(b))-offset)]
		if len(b) > 0 {
			parts, offset, n = append(parts, b), 0, n-int64(len(b))
		}
	}
	return parts
}

// Scatter fills the start of bufs with as much of src as they hold.
func Scatter(bufs [][]byte, src []byte) (err error) {
	defer fault.Catch(&err, fault.Arm())
	for i := 0; i < len(bufs) && len(src) > 0; i++ {
		src = src[copy(bufs[i], src):]
	}
	return nil
}
