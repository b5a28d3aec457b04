package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/sluice-rdma/sluice/rpc"
)

func roundUp(n int64) int64 { return (n + blockSize - 1) / blockSize * blockSize }

// An upload is an object that nobody can see yet. Its writes may run concurrently.
type upload struct {
	root              *os.Root
	file              *os.File
	changes           *feed
	key, part, target string

	mu     sync.Mutex
	chunks map[int64]int64 // the size written at each offset
}

func (s *store) create(key string) (*upload, error) {
	target, err := objectPath(key)
	if err != nil {
		return nil, err
	}
	u := &upload{root: s.root, changes: &s.changes, key: key, part: newPartName(), target: target, chunks: map[int64]int64{}}
	u.file, err = s.root.OpenFile(u.part, os.O_WRONLY|os.O_CREATE|os.O_EXCL|s.directFlag, 0o666)
	if err != nil {
		return nil, err
	}
	return u, nil
}

// write stores the first size bytes of buf, an aligned chunk. O_DIRECT writes whole
// blocks, so the last is padded, and commit cuts the padding off.
func (u *upload) write(buf []byte, offset, size int64) error {
	clear(buf[size:roundUp(size)])
	if _, err := u.file.WriteAt(buf[:roundUp(size)], offset); err != nil {
		return err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.chunks[offset] = size
	return nil
}

// commit replaces the object, if the chunks written make up exactly size bytes.
func (u *upload) commit(size int64) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	var next int64
	for range len(u.chunks) {
		n, ok := u.chunks[next]
		if !ok {
			return rpc.Errorf(rpc.InvalidArgument, "the upload has a gap at byte %d", next)
		}
		next += n
	}
	if next != size {
		return rpc.Errorf(rpc.InvalidArgument, "the upload has %d bytes, not %d", next, size)
	}
	// The bytes must be durable before the name is, or a crash could leave half an object.
	if err := errors.Join(u.file.Truncate(size), u.file.Sync(), u.file.Close()); err != nil {
		return err
	}
	if err := u.changes.apply(change{Key: u.key, Size: size}, func() error { return u.root.Rename(u.part, u.target) }); err != nil {
		return err
	}
	return syncDir(u.root.Open, objectsDir)
}

// Close removes whatever commit has not taken.
func (u *upload) Close() error {
	_ = u.file.Close() // commit may have closed it
	if err := u.root.Remove(u.part); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// A download is one version of an object, whatever becomes of its key.
type download struct {
	file *os.File
	size int64
}

func (s *store) open(key string) (*download, error) {
	name, err := objectPath(key)
	if err != nil {
		return nil, err
	}
	f, err := s.root.OpenFile(name, os.O_RDONLY|s.directFlag, 0)
	if err != nil {
		return nil, keyError(err)
	}
	info, err := f.Stat()
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return &download{f, info.Size()}, nil
}

// read fills buf, an aligned chunk, with the blocks that cover a range, and
// returns the range's own bytes.
func (d *download) read(buf []byte, offset, size int64) ([]byte, error) {
	if offset < 0 || size <= 0 || offset > d.size-size || offset%chunkSize+size > chunkSize {
		return nil, rpc.Errorf(rpc.InvalidArgument, "%d bytes at %d are not within one chunk of the object's %d bytes", size, offset, d.size)
	}
	skip := offset % blockSize
	// The last block ends early, with an error that does not matter if the range is there.
	if n, err := d.file.ReadAt(buf[:roundUp(skip+size)], offset-skip); int64(n) < skip+size {
		return nil, fmt.Errorf("reading the object at byte %d: %w", offset, err)
	}
	return buf[skip : skip+size], nil
}

func (d *download) Close() error { return d.file.Close() }
