package rcqp

import (
	"fmt"
	"sync/atomic"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Reset returns the error for a connection that was lost. It matches ECONNRESET
// and nothing else: callers would take a timeout in the cause for one that they
// can recover from.
func Reset(cause error) error {
	return fmt.Errorf("%w: %s", syscall.ECONNRESET, cause.Error())
}

// Violation returns the error for a peer that broke the protocol.
func Violation(what string) error { return Reset(violation(what)) }

func violation(what string) error {
	return fmt.Errorf("the peer broke Sluice's protocol: %s", what)
}

var completionErrors [256]atomic.Uint64

// CompletionErrors counts, by status, the failures that have ended a connection.
func CompletionErrors() map[string]uint64 {
	counts := map[string]uint64{}
	for status := range completionErrors {
		if n := completionErrors[status].Load(); n > 0 {
			counts[verbs.Status(status).String()] = n
		}
	}
	return counts
}

func (q *QP) failedCompletion(c *verbs.Completion, work string, op verbs.Op) {
	// A flush is only the echo of a failure, which may be polled after it.
	flushed := c.Status == verbs.Flushed
	if q.lost != nil && (flushed || !q.onlyFlushed) {
		return
	}
	if q.onlyFlushed = flushed; !flushed {
		completionErrors[c.Status].Add(1)
	}
	q.lost = fmt.Errorf("%s failed with status %q (%d, vendor code %#x), peer %s: %s",
		work, c.Status, uint8(c.Status), c.Vendor, q.ep.RemoteAddr(), c.Status.LikelyCause(op))
}
