package prefetch

// ForRead asks for the lines of b.
//
//go:noescape
func ForRead(b []byte)

// ForWrite asks for the lines of b, and takes them from every other processor.
//
//go:noescape
func ForWrite(b []byte)
