package main

import (
	"context"
	"io"
	"net"
	"syscall"

	"go.uber.org/atomic"
)

const plainTCP = "go-tcp"

// Go's defaults: no Nagle delay, and socket buffers that the kernel tunes. Most of
// their round trip is two wake-ups, which go-tcp-spin saves as Sluice does.
func init() {
	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		contenders = append(contenders,
			&contender{name: plainTCP, fabric: fabric, runs: runsOverConn, program: connProgram("tcp", onTCP.listen, onTCP.dial)},
			&contender{name: "go-tcp-spin", fabric: fabric, runs: runsAlone, program: connProgram("tcp", listenSpinning, dialSpinning)})
	}
}

type spinningConn struct {
	net.Conn
	raw    syscall.RawConn
	closed atomic.Bool
	// spinFunc is spin, bound once. It takes and leaves the rest here, so that Read does not allocate.
	spinFunc func(uintptr)
	into     []byte
	n        int
	err      error
}

func spinning(c net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	raw, err := c.(*net.TCPConn).SyscallConn()
	s := &spinningConn{Conn: c, raw: raw}
	s.spinFunc = s.spin
	return s, err
}

func (c *spinningConn) Read(p []byte) (int, error) {
	c.into = p
	if err := c.raw.Control(c.spinFunc); err != nil {
		return 0, err
	}
	if c.n == 0 && c.err == nil {
		return 0, io.EOF
	}
	return max(c.n, 0), c.err
}

func (c *spinningConn) spin(fd uintptr) {
	c.err = syscall.EAGAIN
	for (c.err == syscall.EAGAIN || c.err == syscall.EINTR) && !c.closed.Load() {
		c.n, c.err = syscall.Read(int(fd), c.into)
	}
}

func (c *spinningConn) Close() error {
	c.closed.Store(true)
	return c.Conn.Close()
}

type spinningListener struct{ net.Listener }

func (l spinningListener) Accept() (net.Conn, error) { return spinning(l.Listener.Accept()) }

func listenSpinning(network, address string) (net.Listener, error) {
	l, err := net.Listen(network, address)
	return spinningListener{l}, err
}

func dialSpinning(ctx context.Context, network, address string) (net.Conn, error) {
	return spinning(onTCP.dial(ctx, network, address))
}
