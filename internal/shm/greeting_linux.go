package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A greeting is the one message that each end sends on the socket. The dialer's
// brings the memfd with it.
type greeting struct {
	kind   greetingKind
	params verbs.ConnParams
	// dialed is the address that the dialer asked for. A zone travels as its number.
	dialed netip.AddrPort
}

type greetingKind uint8

const (
	greetConnect greetingKind = iota + 1
	greetAccept
	greetReject
)

const (
	greetingMagic = "SLSM"
	layoutVersion = 1
	greetingSize  = 32 + verbs.MaxPrivateSize
)

var errBadGreeting = errors.New("the peer does not speak Sluice's shm handshake")

func (g greeting) encode() []byte {
	b := make([]byte, greetingSize)
	copy(b, greetingMagic)
	b[4], b[5], b[6], b[7] = layoutVersion, byte(g.kind), byte(g.params.ReadDepth), byte(len(g.params.Private))
	addr := g.dialed.Addr().As16()
	copy(b[8:], addr[:])
	binary.LittleEndian.PutUint16(b[24:], g.dialed.Port())
	binary.LittleEndian.PutUint32(b[28:], zoneNumber(g.dialed.Addr()))
	copy(b[32:], g.params.Private)
	return b
}

func zoneNumber(addr netip.Addr) uint32 {
	if ifi := hostaddr.Zone(addr); ifi != nil {
		return uint32(ifi.Index)
	}
	number, _ := strconv.ParseUint(addr.Zone(), 10, 32)
	return uint32(number)
}

func parseGreeting(b []byte) (greeting, error) {
	if len(b) != greetingSize || string(b[:4]) != greetingMagic || b[7] > verbs.MaxPrivateSize {
		return greeting{}, errBadGreeting
	}
	if b[4] != layoutVersion {
		return greeting{}, fmt.Errorf("the peer uses shm layout %d and this process layout %d; upgrade Sluice here", b[4], layoutVersion)
	}
	addr := netip.AddrFrom16([16]byte(b[8:])).Unmap()
	if zone := binary.LittleEndian.Uint32(b[28:]); zone != 0 {
		addr = addr.WithZone(strconv.FormatUint(uint64(zone), 10))
	}
	return greeting{
		kind:   greetingKind(b[5]),
		params: verbs.ConnParams{ReadDepth: int(b[6]), Private: b[32:][:b[7]]},
		dialed: netip.AddrPortFrom(addr, binary.LittleEndian.Uint16(b[24:])),
	}, nil
}

// sendGreeting cannot block, because it is the first thing in the socket.
func sendGreeting(fd int, g greeting, rights []byte) error {
	if len(g.params.Private) > verbs.MaxPrivateSize || g.params.ReadDepth > limits.MaxReadDepth {
		return fmt.Errorf("sending the handshake: %w", unix.EINVAL)
	}
	return sysError("sendmsg", unix.Sendmsg(fd, g.encode(), rights, nil, unix.MSG_NOSIGNAL))
}

var errNoGreeting = errors.New("the peer closed before the handshake")

// readGreeting returns EAGAIN if nothing has come. The caller owns memfd, which
// is -1 if there was none or on an error.
func readGreeting(fd int) (g greeting, memfd int, err error) {
	b, oob := make([]byte, greetingSize), make([]byte, unix.CmsgSpace(4))
	n, oobn, flags, _, err := unix.Recvmsg(fd, b, oob, unix.MSG_CMSG_CLOEXEC)
	if err == unix.ECONNRESET || err == nil && n == 0 {
		err = errNoGreeting
	}
	if err != nil {
		return g, -1, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(oob[:oobn]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	g, err = parseGreeting(b[:n])
	if err == nil && len(fds) == 0 && flags&unix.MSG_CTRUNC != 0 {
		err = sysError("recvmsg", unix.EMFILE)
	}
	if err == nil && len(fds) == 1 {
		return g, fds[0], nil
	}
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
	return g, -1, err
}
