//go:build !amd64

package prefetch

// ForRead asks for the lines of b.
func ForRead([]byte) {}

// ForWrite asks for the lines of b, and takes them from every other processor.
func ForWrite([]byte) {}
