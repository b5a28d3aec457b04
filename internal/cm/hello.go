package cm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// A hello is the private data of a request, an acceptance or a rejection.
// docs/protocol.md has the layout.
type hello struct {
	// The sender speaks the versions from oldest to newest.
	oldest, newest uint8
	refusal        refusal
	// features has a bit for each optional thing that the sender can do. None is
	// defined yet, and unknown ones are ignored.
	features uint32
	peer     rcqp.Peer
	window   uint32
}

const (
	magic     = "SLCE"
	version   = 1
	helloSize = 28

	minFrameSize = 256
	// MinWindow and MaxWindow bound a connection's byte window.
	MinWindow = 1 << 10
	MaxWindow = 1 << 30
)

var errForeign = errors.New("the peer is not a Sluice peer; check the address and the port")

func (h hello) encode() []byte {
	b := append([]byte(magic), helloSize, h.oldest, h.newest, byte(h.refusal))
	b = binary.LittleEndian.AppendUint32(b, h.features)
	b = append(b, byte(h.peer.RecvDepth), byte(h.peer.ReadDepth), 0, 0)
	b = binary.LittleEndian.AppendUint32(b, uint32(h.peer.SmallSize))
	b = binary.LittleEndian.AppendUint32(b, uint32(h.peer.LargeSize))
	return binary.LittleEndian.AppendUint32(b, h.window)
}

// parseHello ignores what follows the fields that it knows: a later version's
// additions, or a fabric's padding.
func parseHello(b []byte) (hello, error) {
	if len(b) < helloSize || string(b[:4]) != magic || b[4] < helloSize || int(b[4]) > len(b) {
		return hello{}, errForeign
	}
	size := func(b []byte) int { return int(min(binary.LittleEndian.Uint32(b), 1<<30)) }
	return hello{
		oldest: b[5], newest: b[6], refusal: refusal(b[7]),
		features: binary.LittleEndian.Uint32(b[8:]),
		peer:     rcqp.Peer{RecvDepth: int(b[12]), ReadDepth: int(b[13]), SmallSize: size(b[16:]), LargeSize: size(b[20:])},
		window:   binary.LittleEndian.Uint32(b[24:]),
	}, nil
}

// check says why no connection can be made with the sender of h.
func (h hello) check() (refusal, error) {
	if h.oldest > version || h.newest < version {
		return refusedVersion, h.versionError()
	}
	p := h.peer
	if p.RecvDepth < rcqp.MinRecvDepth || p.RecvDepth > rcqp.MaxDepth ||
		p.SmallSize < minFrameSize || p.LargeSize < p.SmallSize || h.window < MinWindow || h.window > MaxWindow {
		return refusedInvalid, fmt.Errorf("the peer's handshake is invalid: %d receives of %d or %d bytes, and a window of %d",
			p.RecvDepth, p.SmallSize, p.LargeSize, h.window)
	}
	return 0, nil
}

func (h hello) versionError() error {
	return fmt.Errorf("the peer speaks Sluice's protocol versions %d to %d, and this program version %d; upgrade the older one", h.oldest, h.newest, version)
}

// A refusal is the reason in a rejection.
type refusal uint8

const (
	refusedInvalid refusal = iota + 1
	refusedVersion
	refusedBacklog
	refusedMemory
	refusedDevice
	refusedClosing
)

func (r refusal) encode() []byte { return hello{oldest: version, newest: version, refusal: r}.encode() }

// rejection explains a rejection with the given private data.
func rejection(private []byte, cause error) error {
	h, err := parseHello(private)
	if err != nil {
		return fmt.Errorf("%w: %s", syscall.ECONNREFUSED, cause.Error())
	}
	var why string
	switch h.refusal {
	case refusedInvalid:
		why = "the listener found the handshake invalid"
	case refusedVersion:
		why = h.versionError().Error()
	case refusedBacklog:
		why = "the listener's backlog is full; the server must call Accept sooner or raise ListenConfig.Backlog"
	case refusedMemory:
		why = "the listener has no registered memory left; raise its RLIMIT_MEMLOCK (ulimit -l) or its pool's limit"
	case refusedDevice:
		why = "the listener could not set up a queue pair; it may be out of descriptors, or its device may have failed"
	case refusedClosing:
		why = "the listener is closing"
	default:
		why = fmt.Sprintf("the listener gave reason %d", h.refusal)
	}
	return fmt.Errorf("%w %w: %s", syscall.ECONNREFUSED, ErrRefusedBySluice, why)
}

// ErrRefusedBySluice is matched by a refusal that has a listener's own reason.
var ErrRefusedBySluice = errors.New("by Sluice")
