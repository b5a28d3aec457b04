package conn

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// A Fallback says why a better transport was not used.
type Fallback struct {
	// Transport is the one that was passed over.
	Transport Transport
	Reason    Reason
	// Detail gives the cause and the remedy. Its wording may change.
	Detail string
}

func (f Fallback) String() string {
	return fmt.Sprintf("no %v (%s): %s", f.Transport, f.Reason, f.Detail)
}

// A Reason is the kind of a [Fallback]. Later versions may add more.
type Reason string

const (
	// Disabled means that Config.Transports or SLUICE_TRANSPORTS leaves the transport out, that
	// it is suspended, or that a listener has left it to others after [Listener.File].
	Disabled Reason = "disabled"
	// Unlisted means that the address is not in Config.RDMANets or SLUICE_RDMA_NETS.
	Unlisted Reason = "unlisted"
	// Unavailable means that this host cannot use the transport for that address:
	// it lacks the libraries, a working device or a route.
	Unavailable Reason = "unavailable"
	// NoMemory means that this process is short of memory or of descriptors.
	NoMemory Reason = "no-memory"
	// OtherUser means that the listener on shared memory is not the user who has the TCP socket.
	OtherUser Reason = "other-user"
	// Refused means that the peer does not listen on the transport, or had no room.
	Refused Reason = "refused"
	// Silent means that the peer did not answer in time, now or a moment ago.
	Silent Reason = "silent"
	// Unproven means that the listener on the transport did not show itself to be the server
	// that TCP reaches, now or a moment ago.
	Unproven Reason = "unproven"
	// PeerChoice means that the listener has the transport, and the client has not joined it.
	PeerChoice Reason = "peer-choice"
	// Quiet means that the connection has not had the traffic to pay for the transport.
	Quiet Reason = "quiet"
)

func (s *settings) disabled(t Transport) error {
	return reasoned{Disabled, fmt.Errorf("%s leaves it out; add %v there", s.limitedBy, t)}
}

// A reasoned error has a Reason that its cause does not show.
type reasoned struct {
	reason Reason
	error
}

func (r reasoned) Unwrap() error { return r.error }

// fallbackFor explains the failure of a join or a listen on t.
func fallbackFor(t Transport, err error) Fallback {
	f := Fallback{t, Unavailable, err.Error()}
	switch r, ok := errors.AsType[reasoned](err); {
	case ok:
		f.Reason = r.reason
	case errors.Is(err, setup.Unknown):
		f.Reason = Unproven
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, stream.ErrEnded):
		f.Reason = Refused
		if !errors.Is(err, setup.ErrRefusedBySluice) {
			f.Detail += fmt.Sprintf("; have the server use conn.Listen, with %v allowed", t)
		}
	case errors.Is(err, setup.ErrSlowHost):
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, context.DeadlineExceeded):
		f.Reason = Silent
	case setup.IsShortage(err), t == RDMA && errors.Is(err, syscall.EPERM):
		f.Reason = NoMemory
	case t == SHM && errors.Is(err, syscall.EACCES):
		f.Reason = OtherUser
	}
	return f
}
