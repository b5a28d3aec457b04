package link

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

var completionErrors [256]atomic.Uint32

// CompletionErrors counts, by status, the failures that have ended a path.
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

}
