package link

import (
	"errors"
	"fmt"
	"syscall"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Reset returns the error for a connection that was lost. It matches ECONNRESET
// and nothing else: callers would take a timeout in the cause for one that they
// can recover from.
func Reset(cause error) error {
	return fmt.Errorf("%w: %s", syscall.ECONNRESET, cause.Error())
}

// Violation returns the error for a peer that broke the protocol.
func Violation(what string) error {
	return Reset(errors.New("the peer broke Sluice's protocol: " + what))
}

var completionErrors [256]atomic.Uint32

// CompletionErrors counts, by status, the failures that have ended a connection.
func CompletionErrors() map[string]uint64 {
	counts := map[string]uint64{}
	for status := range completionErrors {
		if n := completionErrors[status].Load(); n > 0 {
			counts[verbs.Status(status).String()] = uint64(n)
		}
	}
	return counts
}

// failed loses the link because of a completion.
func (l *Link) failed(c *verbs.Completion, work string, op verbs.Op) {
	next := lost
	if c.Status == verbs.Flushed {
		next = flushed
	}
	if next <= l.state {
		return
	}
	if next == lost {
		completionErrors[c.Status].Inc()
	}
	l.state = next
	l.cause = fmt.Errorf("%s failed with status %q (%d, vendor code %#x), peer %s: %s",
		work, c.Status, uint8(c.Status), c.Vendor, l.ep.RemoteAddr(), c.Status.LikelyCause(op))
	if c.Status.PeerFault(op) {
		l.cause = verbs.PeerFault(l.cause)
	}
}
