package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

const (
	objectsDir  = "objects"
	incomingDir = "incoming" // uploads that are not committed
	partSuffix  = ".blobstore-part"

	// blockSize is what O_DIRECT needs of offsets, lengths and addresses. Pool
	// buffers are aligned to it.
	blockSize = 4096
)

// A store is a folder of objects. It is safe for concurrent use.
type store struct {
	root       *os.Root
	directFlag int // O_DIRECT, or zero
	changes    feed
}

func openStore(dir string, direct bool) (*store, error) {
	if err := os.Mkdir(dir, 0o777); err == nil {
		if err := syncDir(os.Open, filepath.Join(dir, "..")); err != nil {
			return nil, err
		}
	} else if !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	s := &store{root: root}
	err = s.prepare()
	if err == nil && direct {
		err = s.tryDirect()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("preparing %s: %w", dir, err), root.Close())
	}
	return s, nil
}

func (s *store) close() error { return s.root.Close() }

// prepare makes the folders, and removes the uploads that a crash left.
func (s *store) prepare() error {
	if err := errors.Join(s.root.MkdirAll(objectsDir, 0o777), s.root.MkdirAll(incomingDir, 0o777)); err != nil {
		return err
	}
	parts, err := fs.Glob(s.root.FS(), path.Join(incomingDir, "*"+partSuffix))
	for _, part := range parts {
		err = errors.Join(err, s.root.Remove(part))
	}
	return errors.Join(err, syncDir(s.root.Open, "."))
}

// tryDirect writes a block, because some file systems take the flag and refuse the I/O.
func (s *store) tryDirect() error {
	buf, err := mempool.Get(blockSize)
	if err != nil {
		return err
	}
	defer release(buf)
	clear(buf.Bytes())
	name := newPartName()
	f, err := s.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL|oDirect, 0o666)
	if err == nil {
		_, err = f.Write(buf.Bytes()[:blockSize])
		err = errors.Join(err, f.Close())
	}
	_ = s.root.Remove(name) // a refused open may have created it, or not
	if err == nil {
		s.directFlag = oDirect
	} else if !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

func newPartName() string { return path.Join(incomingDir, rand.Text()+partSuffix) }

func objectPath(key string) (string, error) {
	name, err := fileName(key)
	return path.Join(objectsDir, name), err
}

func (s *store) remove(key string) error {
	name, err := objectPath(key)
	if err != nil {
		return err
	}
	if err := s.changes.apply(change{Key: key, Deleted: true}, func() error { return s.root.Remove(name) }); err != nil {
		return keyError(err)
	}
	return syncDir(s.root.Open, objectsDir)
}

// list returns, in order, the first limit keys that have the prefix and sort after after.
func (s *store) list(prefix, after string, limit int) (entries []entry, more bool, err error) {
	dir, err := s.root.Open(objectsDir)
	if err != nil {
		return nil, false, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	if err != nil {
		return nil, false, err
	}
	var keys []string
	for _, name := range names {
		if key, err := url.QueryUnescape(name); err == nil && key > after && strings.HasPrefix(key, prefix) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		if len(entries) == limit {
			return entries, true, nil
		}
		name, err := objectPath(key)
		if err != nil {
			continue // no put made this file
		}
		// A file that is gone was deleted meanwhile.
		if info, err := s.root.Lstat(name); err == nil && info.Mode().IsRegular() {
			entries = append(entries, entry{key, info.Size()})
		} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, false, err
		}
	}
	return entries, false, nil
}

func keyError(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return rpc.Errorf(rpc.NotFound, "no such key")
	}
	return err
}

// syncDir makes a folder's names durable. Windows has no call for it.
func syncDir(open func(string) (*os.File, error), name string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	dir, err := open(name)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// release drops the error, which only a second release can give.
func release(buf mempool.Buffer) { _ = buf.Release() }
