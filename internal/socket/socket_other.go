//go:build !linux

package socket

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
)

// A Socket cannot be had on this system.
type Socket struct{}

// Watch closes conn, and fails.
func Watch(conn *net.TCPConn, _ func()) (*Socket, error) {
	_ = conn.Close()
	return nil, errors.ErrUnsupported
}

func (*Socket) Read([]byte) (int, error)  { return 0, errors.ErrUnsupported }
func (*Socket) Write([]byte) (int, error) { return 0, errors.ErrUnsupported }
func (*Socket) AwaitRoom()                {}
func (*Socket) Widen()                    {}
func (*Socket) Deafen() error             { return errors.ErrUnsupported }
func (*Socket) Close(bool)                {}

func Peek(*net.TCPConn, []byte) (int, error)   { return 0, errors.ErrUnsupported }
func Pending(*net.TCPListener) bool            { return false }
func SharesPort(*net.TCPListener) bool         { return false }
func V6Only(*net.TCPListener) bool             { return false }
func ReservePort(bool) (uint16, func(), error) { return 0, nil, errors.ErrUnsupported }
func UseReserved(syscall.RawConn) error        { return errors.ErrUnsupported }
func ListenerUID(netip.AddrPort) (int, bool)   { return 0, false }
