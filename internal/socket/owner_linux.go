package socket

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
)

// The layouts are inet_diag_req_v2 and inet_diag_msg, of sock_diag(7).
const (
	requestSize                                     = 56
	portsAt, addrsAt, interfaceAt, cookieAt         = 8, 12, 44, 48
	stateAt, uidAt, inodeAt, answerSize             = 1, 64, 68, 72
	stateEstablished, stateSynReceived, stateListen = 1, 3, 10
)

// Owner returns the user who has the TCP socket with these addresses, in this network
// namespace. Before Accept that is the user who listens.
func Owner(local, remote netip.AddrPort) (uid int, err error) {
	answer, err := lookUp(local, remote)
	if err != nil {
		return 0, err
	}
	// A socket with no inode belongs to no process: it has been closed, or not yet accepted.
	owned := binary.NativeEndian.Uint32(answer[inodeAt:]) != 0
	switch state := answer[stateAt]; {
	case state == stateListen:
		return 0, errNoSocket
	case owned:
	case state == stateEstablished || state == stateSynReceived:
		answer, err = lookUp(local, netip.AddrPortFrom(remote.Addr(), 0))
		if err != nil {
			return 0, err
		}
	default:
		return 0, errNoSocket
	}
	return int(binary.NativeEndian.Uint32(answer[uidAt:])), nil
}

// Accepted reports whether some process is seen to have that socket.
func Accepted(local, remote netip.AddrPort) bool {
	answer, err := lookUp(local, remote)
	return err == nil && answer[stateAt] != stateListen && binary.NativeEndian.Uint32(answer[inodeAt:]) != 0
}

// MayHold reports false if the process is seen not to have that socket. It takes time for each descriptor.
func MayHold(pid int, local, remote netip.AddrPort) bool {
	answer, err := lookUp(local, remote)
	if err != nil {
		return false
	}
	inode, dir := binary.NativeEndian.Uint32(answer[inodeAt:]), fmt.Sprintf("/proc/%d/fd/", pid)
	fds, err := os.ReadDir(dir)
	return inode == 0 || err != nil || slices.ContainsFunc(fds, func(fd os.DirEntry) bool {
		target, err := os.Readlink(dir + fd.Name())
		return target == fmt.Sprintf("socket:[%d]", inode) || errors.Is(err, os.ErrPermission)
	})
}

var errNoSocket = errors.New("no process in this network namespace has the other end of the TCP connection")

// lookUp finds the socket that a packet from remote to local would reach, which may be a listener.
func lookUp(local, remote netip.AddrPort) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	message := make([]byte, unix.NLMSG_HDRLEN+requestSize)
	binary.NativeEndian.PutUint32(message, uint32(len(message)))
	binary.NativeEndian.PutUint16(message[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(message[6:], unix.NLM_F_REQUEST)
	request := message[unix.NLMSG_HDRLEN:]
	request[0], request[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if local.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request[portsAt:], local.Port())
	binary.BigEndian.PutUint16(request[portsAt+2:], remote.Port())
	copy(request[addrsAt:], local.Addr().AsSlice())
	copy(request[addrsAt+16:], remote.Addr().AsSlice())
	// The lookup finds a socket that is bound to an interface only by that interface.
	if on := hostaddr.Holder(local.Addr()); on != 0 {
		binary.NativeEndian.PutUint32(request[interfaceAt:], uint32(on))
	}
	binary.NativeEndian.PutUint64(request[cookieAt:], math.MaxUint64)

	_, _ = unix.Write(fd, message) // the answer is there when it returns, or else none
	answer := make([]byte, 512)
	n, err := unix.Read(fd, answer)
	if err != nil {
		return nil, fmt.Errorf("the kernel does not say who has a socket (sock_diag: %w)", err)
	}
	if n < unix.NLMSG_HDRLEN+answerSize || binary.NativeEndian.Uint16(answer[4:]) != unix.SOCK_DIAG_BY_FAMILY {
		return nil, errNoSocket
	}
	return answer[unix.NLMSG_HDRLEN:], nil
}

// InOwnNamespace reports whether the socket is in the network namespace of the calling thread.
// A program can dial or listen from a thread that it has moved to another, where the same
// addresses mean other peers. A kernel before 5.14 does not say, and is taken to agree.
func (s *Socket) InOwnNamespace() bool {
	own, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(own)
	want, _ := unix.GetsockoptUint64(own, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	got := want
	_ = s.control(func(fd int) error {
		if cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE); err == nil {
			got = cookie
		}
		return nil
	})
	return got == want
}
