package shm

import (
	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
)

// A doorbell wakes the peer by a byte on the socket, and is the verbs.Channel for
// the bytes that the peer sends. Its QP's caller serialises it.
type doorbell struct {
	// File is set by the handshake.
	*fdwatch.File
	fd int
	// unread is the most bytes that an honest peer can have left in the socket.
	unread int
	// greeted says that the socket holds no greeting, which a drain would eat.
	// It alone may be set at any time.
	greeted atomic.Bool
}

// drainEvery saves a system call for most wake-ups: the socket is watched for
// new bytes, whether or not old ones are there, and it holds some hundreds.
const drainEvery = 16

var bellByte = []byte{0}

// ring ignores failure. A full socket has woken the peer already, and a closed
// one is noticed by the watch.
func (d *doorbell) ring() { _ = unix.Sendto(d.fd, bellByte, unix.MSG_NOSIGNAL, nil) }

// expect makes room for the peer to ring once more.
func (d *doorbell) expect() {
	d.unread++
	if d.unread >= drainEvery {
		d.drain()
	}
}

func (d *doorbell) drain() {
	if d.greeted.Load() {
		var discard [2 * drainEvery]byte
		_, _ = unix.Read(d.fd, discard[:])
		d.unread = 0
	}
}

// Release drains first, or the old bytes would raise an event.
func (d *doorbell) Release() error {
	d.drain()
	return d.File.Release()
}
