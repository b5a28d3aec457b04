package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"go.uber.org/atomic"
)

// The bare ring is the limit of shared memory: two copies and a spin, with no
// lock, deadline, check or way to sleep. A TCP connection only names its file.
func init() {
	contenders = append(contenders, &contender{
		name: "bare-ring", fabric: fabricSHM, runs: runsAlone,
		program: connProgram("tcp", func(network, address string) (net.Listener, error) {
			l, err := net.Listen(network, address)
			return ringListener{l}, err
		}, dialRing),
	})
}

const (
	ringSize = 1 << 20
	// ringStep lets the two copies of a large message overlap.
	ringStep = 32 << 10
)

// Each counter has its own pair of cache lines.
type ring struct {
	written, read, closed struct {
		atomic.Uint64
		_ [120]byte
	}
	bytes [ringSize]byte
}

type ringConn struct {
	net.Conn
	in, out *ring
	// These are the peer's counters as last seen.
	arrived, freed uint64
}

// mapRings leaves the file mapped, since Close may come under a Read.
func mapRings(c net.Conn, f *os.File, side int) (net.Conn, error) {
	size := int(unsafe.Sizeof([2]ring{}))
	if err := f.Truncate(int64(size)); err != nil {
		return nil, err
	}
	mem, err := syscall.Mmap(int(f.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	rings := (*[2]ring)(unsafe.Pointer(&mem[0]))
	return &ringConn{Conn: c, in: &rings[side], out: &rings[1-side]}, nil
}

const ringPrefix = "/dev/shm/sluice-bench-"

type ringListener struct{ net.Listener }

func (l ringListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	f, err := os.OpenFile(ringPath(c.LocalAddr(), c.RemoteAddr()), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	rc, err := mapRings(c, f, 0)
	_, readyErr := c.Write([]byte{0})
	return rc, errors.Join(err, readyErr)
}

func ringPath(server, client net.Addr) string { return fmt.Sprint(ringPrefix, server, "-", client) }

func dialRing(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	_, readyErr := c.Read(make([]byte, 1))
	f, err := os.OpenFile(ringPath(c.RemoteAddr(), c.LocalAddr()), os.O_RDWR, 0)
	if err != nil {
		return nil, errors.Join(readyErr, err, c.Close())
	}
	defer os.Remove(f.Name())
	defer f.Close()
	return mapRings(c, f, 1)
}

func (c *ringConn) Read(p []byte) (int, error) {
	at := c.in.read.Load()
	for c.arrived == at {
		c.arrived = c.in.written.Load()
		if c.arrived == at && c.in.closed.Load() != 0 {
			return 0, io.EOF
		}
	}
	from := c.in.bytes[at%ringSize:]
	n := copy(p, from[:min(uint64(len(from)), c.arrived-at)])
	c.in.read.Store(at + uint64(n))
	return n, nil
}

func (c *ringConn) Write(p []byte) (total int, err error) {
	for at := c.out.written.Load(); total < len(p); {
		for at-c.freed == ringSize {
			c.freed = c.out.read.Load()
			if c.out.closed.Load() != 0 {
				return total, io.ErrClosedPipe
			}
		}
		to := c.out.bytes[at%ringSize:]
		n := copy(to[:min(uint64(len(to)), ringSize-(at-c.freed), ringStep)], p[total:])
		at, total = at+uint64(n), total+n
		c.out.written.Store(at)
	}
	return total, nil
}

func (c *ringConn) Close() error {
	c.in.closed.Store(1)
	c.out.closed.Store(1)
	return c.Conn.Close()
}
