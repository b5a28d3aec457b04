package main

import (
	"context"
	"io"
	"net"
	"syscall"
	"unsafe"
)

// go-tcp-vectored moves blocks with writev and readv, and no copy of its own. A request is a byte
// that says whether it writes, and the list of blocks. A write is answered with one byte.
func init() {
	contenders = append(contenders, &contender{
		name: "go-tcp-vectored", fabric: fabricSHM, runs: movesBlocks,
		program: delayed(&program{serveVectored, connectVectored}),
	})
}

func serveVectored(w *workload, host string) (listener, error) {
	store, err := newBlockStore(w)
	if err != nil {
		return nil, err
	}
	l, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, err
	}
	go acceptAll(l, &workload{overConn: &connWorkload{handle: func(c net.Conn, _ int) (err error) {
		v, request := &vectoredConn{TCPConn: c.(*net.TCPConn)}, make([]byte, 1+2*blocksPerBatch)
		for blocks := [][]byte(nil); err == nil; {
			_, err = io.ReadFull(c, request)
			if err != nil {
				break
			}
			blocks = store.appendBlocks(blocks[:0], request[1:])
			if request[0] == 0 {
				err = v.writev(nil, blocks)
				continue
			}
			err = v.readv(blocks)
			if err == nil {
				_, err = c.Write(request[:1])
			}
		}
		return err
	}}})
	return l, nil
}

func connectVectored(ctx context.Context, w *workload, addr string) (client, error) {
	c, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	v, request := &vectoredConn{TCPConn: c.(*net.TCPConn)}, make([]byte, 1)
	return newBlockClient(w, c, func(writes bool, list []byte, blocks [][]byte) error {
		request = append(append(request[:0], 0), list...)
		if !writes {
			if _, err := c.Write(request); err != nil {
				return err
			}
			return v.readv(blocks)
		}
		request[0] = 1
		if err := v.writev(request, blocks); err != nil {
			return err
		}
		_, err := io.ReadFull(c, request[:1])
		return err
	})
}

type vectoredConn struct {
	*net.TCPConn
	parts  [][]byte
	iovecs []syscall.Iovec
}

func (c *vectoredConn) writev(head []byte, blocks [][]byte) error {
	c.parts = append(append(c.parts[:0], head), blocks...)
	buffers := net.Buffers(c.parts)
	_, err := buffers.WriteTo(c.TCPConn)
	return err
}

func (c *vectoredConn) readv(blocks [][]byte) error {
	c.iovecs = c.iovecs[:0]
	for _, b := range blocks {
		v := syscall.Iovec{Base: &b[0]}
		v.SetLen(len(b))
		c.iovecs = append(c.iovecs, v)
	}
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	rest := c.iovecs
	waitErr := raw.Read(func(fd uintptr) bool {
		for len(rest) > 0 && err == nil {
			got, _, errno := syscall.Syscall(syscall.SYS_READV, fd, uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)))
			switch {
			case errno == syscall.EAGAIN:
				return false
			case errno == syscall.EINTR:
			case errno != 0:
				err = errno
			case got == 0:
				err = io.ErrUnexpectedEOF
			default:
				rest = advance(rest, int(got))
			}
		}
		return true
	})
	if err == nil {
		err = waitErr
	}
	return err
}

func advance(iovecs []syscall.Iovec, n int) []syscall.Iovec {
	for ; n > 0 && n >= int(iovecs[0].Len); iovecs = iovecs[1:] {
		n -= int(iovecs[0].Len)
	}
	if n > 0 {
		iovecs[0].Base = (*byte)(unsafe.Add(unsafe.Pointer(iovecs[0].Base), n))
		iovecs[0].SetLen(int(iovecs[0].Len) - n)
	}
	return iovecs
}
