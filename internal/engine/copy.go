package engine

import (
	"io"
	"io/fs"

	"github.com/sluice-rdma/sluice/internal/stream"
)

// CopyFrom writes what it reads from r. It keeps the two kinds of error apart,
// because only the connection's own need wrapping.
func (c *Conn) CopyFrom(r io.Reader) (total int64, readErr, writeErr error) {
	// Any other reader may block for ever, and must not hold pinned memory meanwhile.
	direct := isRegularFile(r)
	buf := stream.NewScratch()
	defer buf.Release()
	for readErr == nil && writeErr == nil {
		var (
			n      int
			frame  Frame
			framed bool
		)
		if direct {
			frame, framed = c.NewFrame()
		}
		if framed {
			n, readErr = r.Read(frame.Bytes())
			n, writeErr = c.WriteFrame(frame, n)
			if writeErr != nil {
				frame.Release()
			}
		} else {
			n, readErr = r.Read(buf[:])
			if n > 0 {
				n, writeErr = c.Write(buf[:n])
			}
		}
		total += int64(n)
	}
	if readErr == io.EOF {
		readErr = nil
	}
	return total, readErr, writeErr
}

func isRegularFile(r io.Reader) bool {
	if limited, ok := r.(*io.LimitedReader); ok {
		r = limited.R
	}
	file, ok := r.(interface{ Stat() (fs.FileInfo, error) })
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular()
}

// CopyTo writes to w until the stream ends.
func (c *Conn) CopyTo(w io.Writer) (total int64, readErr, writeErr error) {
	for readErr == nil && writeErr == nil {
		// An idle connection holds no buffer.
		c.enter(&c.in.side)
		readErr = c.awaitInput(true)
		c.leave(&c.in.side)
		if readErr != nil {
			break
		}
		buf := stream.NewScratch()
		var n, written int
		n, readErr = c.Read(buf[:])
		if n > 0 {
			written, writeErr = w.Write(buf[:n])
		}
		buf.Release()
		total += int64(written)
		if written < n && writeErr == nil {
			writeErr = io.ErrShortWrite
		}
	}
	if readErr == io.EOF {
		readErr = nil
	}
	return total, readErr, writeErr
}
