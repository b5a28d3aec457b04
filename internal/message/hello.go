package message

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/wire"
)

// A Hello is the first bytes of each end, the dialer's first.
type Hello struct {
	MaxSize int
	// Window is how many bytes of messages the other end may send ahead of Receive.
	Window int
	// Token is random, and tells this end's windows from those of other connections.
	Token uint32
	// Data is the program's own. With Rejects it is the reason, and the connection ends.
	Data []byte
	// Busy says that it is not the listener's program that rejects, but its backlog.
	Rejects, Busy bool
}

const (
	helloMagic = "SLCM"
	helloSize  = 19
	// MaxData is the most data of its own that a program can put in a handshake, and MaxReason
	// the most text that its rejection carries.
	MaxData   = 16
	MaxReason = 47
	// MaxWindow is the largest Window that is not raised to hold two messages.
	MaxWindow = 1 << 30
)

// Rejection returns the hello of a listener's program that turns a dialer away.
func Rejection(reason string) Hello {
	return Hello{Rejects: true, Data: []byte(strings.ToValidUTF8(reason[:min(len(reason), MaxReason)], ""))}
}

// Append adds the hello to b.
func (h Hello) Append(b []byte) []byte {
	b = append(append(b, helloMagic...), wire.Version, 0, byte(len(h.Data)))
	if h.Rejects && h.Busy {
		b[len(b)-2] = 2
	} else if h.Rejects {
		b[len(b)-2] = 1
	}
	b = le.AppendUint32(le.AppendUint32(le.AppendUint32(b, uint32(h.MaxSize)), uint32(h.Window)), h.Token)
	return append(b, h.Data...)
}

var errForeign = fmt.Errorf("%w: the peer is another program, or uses package conn; check the address, and use package cm on both ends", syscall.ECONNREFUSED)

// ReadHello reads one, and nothing after it.
func ReadHello(r io.Reader) (Hello, error) {
	var b [helloSize]byte
	_, err := io.ReadFull(r, b[:len(helloMagic)])
	if err == nil && string(b[:len(helloMagic)]) != helloMagic {
		return Hello{}, errForeign
	}
	if err == nil {
		_, err = io.ReadFull(r, b[len(helloMagic):])
	}
	h := Hello{int(le.Uint32(b[7:]) & (1<<31 - 1)), int(le.Uint32(b[11:]) & (1<<31 - 1)), le.Uint32(b[15:]), make([]byte, b[6]), b[5] != 0, b[5] == 2}
	switch {
	case err != nil:
	case b[4] != wire.Version:
		return h, wire.VersionError(b[4])
	case len(h.Data) > MaxReason || !h.Rejects && (len(h.Data) > MaxData || h.MaxSize < 1 || h.MaxSize > MaxSize || h.Window < PrefixSize+h.MaxSize):
		return h, fmt.Errorf("%w: the peer's handshake is invalid", syscall.ECONNREFUSED)
	default:
		_, err = io.ReadFull(r, h.Data)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || err == io.EOF {
		err = fmt.Errorf("%w: the peer ended the handshake (%w)", syscall.ECONNREFUSED, ErrNoHello)
	}
	return h, err
}

// ErrNoHello says that the peer hung up before it had said hello.
var ErrNoHello = errors.New("it sent no hello")
