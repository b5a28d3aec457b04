//go:build !linux

package socket

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
)

type system struct{}

// Init makes s the socket of tcp.
func (s *Socket) Init(tcp *net.TCPConn) { s.TCP = tcp }

func (s *Socket) receive(p []byte, wait bool) (n int, err error) {
	switch {
	case !wait:
	case p == nil:
		n, err = s.fillWith(s.TCP.Read)
	default:
		n, err = s.TCP.Read(p)
	}
	return n, Cause(err)
}

// Write takes nothing unless it may wait.
func (s *Socket) Write(bufs [][]byte, wait bool) (int, error) {
	if !wait {
		return 0, nil
	}
	consumed := net.Buffers(slices.Clone(bufs))
	n, err := consumed.WriteTo(s.TCP)
	return int(n), Cause(err)
}

func (*Socket) FD() int              { return 0 }
func (*Socket) ExpectMark() error    { return errors.ErrUnsupported }
func (*Socket) Mark() error          { return errors.ErrUnsupported }
func (*Socket) MarkArrived() bool    { return false }
func (*Socket) HungUp() bool         { return false }
func (*Socket) Idle() bool           { return true }
func (*Socket) Void() bool           { return false }
func (*Socket) Drained() bool        { return true }
func (*Socket) Widen(int)            {}
func (*Socket) InOwnNamespace() bool { return true }

// A Watch cannot be had on this system.
type Watch struct{}

func (*Watch) Set(*Socket, bool, bool, func(bool)) error { return errors.ErrUnsupported }

func Pending(*net.TCPListener) bool                          { return false }
func SharesPort(*net.TCPListener) bool                       { return false }
func V6Only(*net.TCPListener) bool                           { return false }
func ReservePort(bool) (uint16, func(), error)               { return 0, nil, errors.ErrUnsupported }
func UseReserved(syscall.RawConn) error                      { return errors.ErrUnsupported }
func Owner(_, _ netip.AddrPort) (int, error)                 { return 0, errors.ErrUnsupported }
func Accepted(_, _ netip.AddrPort) bool                      { return false }
func MayHold(int, netip.AddrPort, netip.AddrPort) bool       { return false }
func WatchListener(*net.TCPListener, func()) (func(), error) { return nil, errors.ErrUnsupported }
