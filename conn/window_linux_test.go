package conn_test

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
)

func TestSmallestWindowHoldsASegment(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	c, err := (&conn.Dialer{Config: conn.Config{WindowSize: 1 << 10, Transports: []conn.Transport{conn.TCP}}}).Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	raw, _ := c.(*conn.Conn).TCPConn().SyscallConn()
	var size int
	_ = raw.Control(func(fd uintptr) { size, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF) })
	if size != 2*64<<10 { // the kernel doubles it
		t.Errorf("the receive buffer has %d bytes (%v)", size, err)
	}
}
