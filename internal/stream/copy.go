package stream

import (
	"io"
	"io/fs"
)

// CopyFrom writes what it reads from r. It keeps the two kinds of error apart,
// because only the stream's own need wrapping.
func (s *Stream) CopyFrom(r io.Reader) (total int64, readErr, writeErr error) {
	// Any other reader may block for ever, and must not hold pinned memory meanwhile.
	direct := isRegularFile(r)
	buf := frameBuffers.Get().(*frameBuffer)
	defer frameBuffers.Put(buf)
	for readErr == nil && writeErr == nil {
		var (
			n      int
			frame  Frame
			framed bool
		)
		if direct {
			frame, framed = s.NewFrame()
		}
		if framed {
			n, readErr = r.Read(frame.Bytes())
			if n, writeErr = s.WriteFrame(frame, n); writeErr != nil {
				frame.Release()
			}
		} else if n, readErr = r.Read(buf[:]); n > 0 {
			n, writeErr = s.Write(buf[:n])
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
func (s *Stream) CopyTo(w io.Writer) (total int64, readErr, writeErr error) {
	for writeErr == nil {
		// An idle connection holds no buffer.
		s.enter(&s.in.side)
		readErr = s.awaitInput(true)
		s.leave(&s.in.side)
		if readErr != nil {
			break
		}
		buf := frameBuffers.Get().(*frameBuffer)
		var n, written int
		if n, readErr = s.Read(buf[:]); n > 0 {
			if written, writeErr = w.Write(buf[:n]); written < n && writeErr == nil {
				writeErr = io.ErrShortWrite
			}
		}
		frameBuffers.Put(buf)
		if total += int64(written); readErr != nil {
			break
		}
	}
	if readErr == io.EOF {
		readErr = nil
	}
	return total, readErr, writeErr
}
