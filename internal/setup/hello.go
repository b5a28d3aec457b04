package setup

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An Offer is what one end says of itself.
type Offer struct {
	Link link.Params
	// Window is the number of bytes that the other end may send at first.
	Window int
	// MTU is that of a RoCE port, or zero if it is not said.
	MTU int
	// Messages is nil for a byte stream.
	Messages *Messages
	// Wills says that the sender reads a will in shared memory.
	Wills bool
	// Bond is zero on a message connection.
	Bond Bond
}

// Messages is what an end of a message connection adds.
type Messages struct {
	MaxSize int
	// Token is random, and tells this end's windows from those of other connections.
	Token uint32
	// Data is the program's own, of at most MaxData bytes.
	Data []byte
}

func (m *Messages) withToken() *Messages {
	if m == nil {
		return nil
	}
	return &Messages{m.MaxSize, rand.Uint32(), m.Data}
}

// A hello is the private data of a request, an acceptance or a rejection.
// docs/protocol.md has the layout.
type hello struct {
	// The sender speaks the versions from oldest to newest.
	oldest, newest uint8
	refusal        refusal
	Offer
}

const (
	magic     = "SLCE"
	helloSize = 28
	// Message connections have versions of their own, from firstMessageVersion on, so
	// that a stream peer of any release refuses them.
	streamVersion       = 1
	firstMessageVersion = 128
	messageVersion      = firstMessageVersion + 1
	messageHelloSize    = helloSize + 9

	// MaxData is the most data of its own that a program can put in a handshake.
	MaxData = 16
	// maxReason is the most text that a program's rejection carries.
	maxReason = verbs.MaxPrivateSize - 9

	minFrameSize = 256
)

func (o Offer) version() uint8 {
	if o.Messages != nil {
		return messageVersion
	}
	return streamVersion
}

func newHello(o Offer) hello { return hello{oldest: o.version(), newest: o.version(), Offer: o} }

var errForeign = errors.New("the peer is not a Sluice peer; check the address and the port")

func (h hello) encode() []byte {
	b := append([]byte(magic), 0, h.oldest, h.newest, byte(h.refusal))
	b = binary.LittleEndian.AppendUint32(b, h.features())
	b = append(b, byte(h.Link.RecvDepth), byte(h.Link.ReadDepth), byte(h.MTU/mtuUnit), 0)
	b = binary.LittleEndian.AppendUint32(b, uint32(h.Link.SmallSize))
	b = binary.LittleEndian.AppendUint32(b, uint32(h.Link.LargeSize))
	b = binary.LittleEndian.AppendUint32(b, uint32(h.Window))
	if m := h.Messages; m != nil {
		b = binary.LittleEndian.AppendUint32(b, uint32(m.MaxSize))
		b = binary.LittleEndian.AppendUint32(b, m.Token)
		b = append(append(b, byte(len(m.Data))), m.Data...)
	}
	b = h.Bond.append(b)
	b[4] = byte(len(b))
	return b
}

// parseHello ignores what follows the fields that it knows: a later version's
// additions, or a fabric's padding.
func parseHello(b []byte) (hello, error) {
	if len(b) < helloSize || string(b[:4]) != magic || b[4] < helloSize || int(b[4]) > len(b) {
		return hello{}, errForeign
	}
	b = b[:b[4]]
	size := func(b []byte) int { return int(min(binary.LittleEndian.Uint32(b), stream.MaxWindow+1)) }
	h := hello{oldest: b[5], newest: b[6], refusal: refusal(b[7])}
	h.Link = link.Params{RecvDepth: int(b[12]), ReadDepth: int(b[13]), SmallSize: size(b[16:]), LargeSize: size(b[20:])}
	h.Window, h.MTU = size(b[24:]), int(b[14])*mtuUnit
	if h.oldest >= firstMessageVersion && len(b) >= messageHelloSize && int(b[36]) <= len(b)-messageHelloSize {
		h.Messages = &Messages{size(b[28:]), binary.LittleEndian.Uint32(b[32:]), bytes.Clone(b[messageHelloSize:][:b[36]])}
	}
	features := binary.LittleEndian.Uint32(b[8:])
	h.Wills = features&featureWills != 0
	if h.oldest < firstMessageVersion {
		h.Bond = parseBond(features, b[helloSize:])
	}
	return h, nil
}

// check says why an end that speaks version can make no connection with the sender of h.
func (h hello) check(version uint8) (refusal, error) {
	if h.oldest > version || h.newest < version || h.oldest < firstMessageVersion && version >= firstMessageVersion {
		return refusedVersion, h.versionError(version)
	}
	p := h.Link
	if p.RecvDepth < link.MinRecvDepth || p.RecvDepth > link.MaxDepth ||
		p.SmallSize < minFrameSize || p.LargeSize < p.SmallSize || h.Window < stream.MinWindow || h.Window > stream.MaxWindow {
		return refusedInvalid, fmt.Errorf("the peer's handshake is invalid: %d receives of %d or %d bytes, and a window of %d",
			p.RecvDepth, p.SmallSize, p.LargeSize, h.Window)
	}
	if version == messageVersion && (h.Messages == nil || h.Messages.MaxSize < 1 || h.Messages.MaxSize >= h.Window) {
		return refusedInvalid, errors.New("the peer's handshake is invalid: it has no message size that fits its window")
	}
	return 0, nil
}

func (h hello) versionError(version uint8) error {
	switch peerMessages := h.oldest >= firstMessageVersion; {
	case peerMessages && version < firstMessageVersion:
		return errors.New("the peer exchanges messages, and this end a byte stream; use package cm on both ends, or package conn")
	case !peerMessages && version >= firstMessageVersion:
		return errors.New("the peer exchanges a byte stream, and this end messages; use package cm on both ends, or package conn")
	}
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
	refusedByProgram
	refusedMTU
	refusedNoTie
	refusedUntied
	refusedJoin
)

func (r refusal) encode(version uint8) []byte { return r.encodeWithMTU(version, 0) }

func (r refusal) encodeWithMTU(version uint8, mtu int) []byte {
	return hello{oldest: version, newest: version, refusal: r, Offer: Offer{MTU: mtu}}.encode()
}

// encodeReason makes a program's rejection, whose text takes the place of the offer.
func encodeReason(reason string) []byte {
	reason = strings.ToValidUTF8(reason[:min(len(reason), maxReason)], "")
	b := make([]byte, verbs.MaxPrivateSize)
	copy(b, refusedByProgram.encode(messageVersion))
	b[4], b[8] = verbs.MaxPrivateSize, byte(len(reason))
	copy(b[9:], reason)
	return b
}

// A Rejection is a listening program's own refusal. Its value is the reason.
type Rejection string

func (r Rejection) Error() string {
	return fmt.Sprintf("the listener rejected the request: %q", string(r))
}

// rejection explains a rejection with the given private data, to a dialer that offered own.
func rejection(private []byte, cause error, own Offer) error {
	if errors.Is(cause, verbs.ErrStale) {
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, cause)
	}
	h, err := parseHello(private)
	if err != nil {
		return fmt.Errorf("%w: %s", syscall.ECONNREFUSED, cause.Error())
	}
	var why string
	switch h.refusal {
	case refusedInvalid:
		why = "the listener found the handshake invalid"
	case refusedVersion:
		why = h.versionError(own.version()).Error()
	case refusedBacklog:
		why = "the listener's backlog is full; the server must call Accept sooner or raise its Backlog"
	case refusedMemory:
		why = "the listener has no registered memory left; raise its RLIMIT_MEMLOCK (ulimit -l) or its pool's limit"
	case refusedDevice:
		why = "the listener could not set up a queue pair; it may be out of descriptors, or its device may have failed"
	case refusedClosing:
		why = "the listener is closing"
	case refusedNoTie:
		why = "the listener has no TCP port to tie the connection to"
	case refusedUntied:
		why = "the listener takes only connections that are tied to TCP; dial with the network that it listens on"
	case refusedJoin:
		return fmt.Errorf("%w %w: %w", syscall.ECONNREFUSED, ErrRefusedBySluice, ErrNoSession)
	case refusedMTU:
		return fmt.Errorf("%w %w: %w", syscall.ECONNREFUSED, ErrRefusedBySluice, mtuError{own.MTU, h.MTU})
	case refusedByProgram:
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, Rejection(private[9:][:min(int(private[8]), len(private)-9)]))
	default:
		why = fmt.Sprintf("the listener gave reason %d", h.refusal)
	}
	return fmt.Errorf("%w %w: %s", syscall.ECONNREFUSED, ErrRefusedBySluice, why)
}

// ErrRefusedBySluice is matched by a refusal that has a listener's own reason.
var ErrRefusedBySluice = errors.New("by Sluice")
