// Package desk is how the two ends of a TCP connection find each other within one network
// namespace of a Linux host, to share memory.
//
// A desk is an abstract Unix socket that is named after the listener's TCP port. Several processes
// may serve or dial one port, so each takes the first free slot, and a caller asks them all.
// Anyone can bind any name. So a name proves nothing, and the caller must check whom it has reached.
package desk

import (
	"fmt"
	"net/netip"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/wire"
)

// Slots is how many processes can have a desk for one port, in each role.
const Slots = 64

// A Verb is what a caller wants.
type Verb uint8

const (
	// Find asks whether the process has the connection, and has a listener accept that if it has not yet.
	Find Verb = iota + 1
	// Introduce gives a listener the Secret of a raw connection, and a segment for it.
	Introduce
	// Join gives a segment for a connection that has greeted. It is named by its addresses if they
	// are set, and otherwise by ID.
	Join
	// Nudge asks a dialer to join now. It answers when it has tried.
	Nudge
)

// A Request is a caller's one message. docs/protocol.md has the layout.
type Request struct {
	Verb Verb
	// Messages says that the caller is package cm.
	Messages bool
	// Dialer and Listener are the addresses of the TCP connection.
	Dialer, Listener netip.AddrPort
	Secret           wire.Secret
	ID               wire.ID
	Proof            wire.Digest
}

const requestSize = 2 + 2*wire.AddrSize + 16 + 8 + 16

func (r *Request) encode() []byte {
	b := []byte{byte(r.Verb), 0}
	if r.Messages {
		b[1] = 1
	}
	b = wire.AppendAddr(wire.AppendAddr(b, r.Dialer), r.Listener)
	return append(append(append(b, r.Secret[:]...), r.ID[:]...), r.Proof[:]...)
}

func parseRequest(b *[requestSize]byte) Request {
	addrs, rest := wire.ParseAddrs(b[2:][:2*wire.AddrSize]), b[2+2*wire.AddrSize:]
	return Request{Verb(b[0]), b[1] != 0, addrs[0], addrs[1], wire.Secret(rest), wire.ID(rest[16:]), wire.Digest(rest[24:])}
}

// An Answer is the one message back.
type Answer struct {
	// Refusal is zero for yes.
	Refusal uint8
	Proof   wire.Digest
}

const answerSize = 1 + 16

// ErrNobody says that no desk for the port has the connection.
var ErrNobody = fmt.Errorf("%w: no Sluice listener of this version on this host has the connection", syscall.ECONNREFUSED)

// ErrUnheard says that a desk hung up before it had read the request, as it does on a caller that has stalled.
var ErrUnheard = fmt.Errorf("%w: the peer hung up on its Unix socket before it had the request; this process may have stalled", syscall.ECONNREFUSED)
