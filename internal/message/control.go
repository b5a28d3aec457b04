package message

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/vector"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// The first byte of a control frame.
const (
	// ctlNeed asks for room for messages, and ctlGrant has the count up to which there is.
	ctlNeed = iota + 1
	ctlGrant
	// ctlKeys has a window's id, the epoch of a path, and its address and key on that for each segment.
	ctlKeys
	// ctlRevoke has the id of a window whose keys are about to end, and ctlRevoked says that they may.
	ctlRevoke
	ctlRevoked
	// ctlRead and ctlWrite have a tag and ranges. ctlDone has the tag and a status.
	ctlRead
	ctlWrite
	ctlDone
	// ctlAbandon has the tag of a write whose other bytes will not come.
	ctlAbandon
	// ctlFence has the epoch of a path that was lost under WRITEs. Later frames wait for its end.
	ctlFence
)

const (
	// maxRanges is how many one request has at most, and maxRequests how many may be unanswered.
	maxRanges   = 1024
	maxRequests = 64
	rangeSize   = 20
	maxControl  = 1 + tagSize + maxRanges*rangeSize
	// maxQueued is more control frames than an honest peer can leave unread.
	maxQueued = 16 << 20
)

// control starts a frame for post. It needs mu until then.
func (c *Conn) control(what byte) []byte { return append(c.scratch[:PrefixSize], what) }

// The status of a transfer that the owner's library has served.
const (
	statusOK = iota
	statusClosed
	statusRange
	statusFault
)

var (
	// ErrWindowClosed is the error of a transfer whose window its owner has closed.
	ErrWindowClosed = errors.New("the window is closed")
	errRange        = errors.New("the owner's window does not have that range, or is read-only")
	errOwnerFault   = fmt.Errorf("at the window's owner: %w", fault.Err)

	statusErrors = [...]error{statusClosed: ErrWindowClosed, statusRange: errRange, statusFault: errOwnerFault}
)

func statusOf(err error) byte {
	switch {
	case err == nil:
		return statusOK
	case errors.Is(err, errRange):
		return statusRange
	case errors.Is(err, syscall.EFAULT):
		return statusFault
	}
	return statusClosed
}

var controlSizes = [...]int{ctlNeed: 0, ctlGrant: 8, ctlKeys: 12, ctlRevoke: 8, ctlRevoked: 8, ctlRead: 4, ctlWrite: 4, ctlDone: 5, ctlAbandon: 4, ctlFence: 4}

// controlArrived needs mu. b is valid only during the call.
func (c *Conn) controlArrived(b []byte) error {
	what, b := b[0], b[1:]
	switch {
	case what == 0 || int(what) >= len(controlSizes) || len(b) < controlSizes[what]:
		return wire.Violation(fmt.Sprintf("it sent a control frame of kind %d with %d bytes", what, len(b)))
	case len(c.controls) > maxQueued:
		return wire.Violation("it asks for answers and does not read them")
	}
	switch what {
	case ctlNeed:
		c.needed = true
		c.grant()
	case ctlGrant:
		c.granted.Store(max(c.granted.Load(), le.Uint64(b)))
	case ctlKeys:
		return c.keysArrived(le.Uint64(b), le.Uint32(b[8:]), b[12:])
	case ctlRevoke:
		c.revokeArrived(le.Uint64(b))
	case ctlRevoked:
		delete(c.revoking, le.Uint64(b))
	case ctlRead, ctlWrite:
		return c.requestArrived(what == ctlWrite, le.Uint32(b), b[tagSize:])
	case ctlDone:
		return c.doneArrived(le.Uint32(b), b[4])
	case ctlAbandon:
		if s := c.writes[le.Uint32(b)]; s != nil {
			c.endWrite(s)
		}
	case ctlFence:
		c.outlive(le.Uint32(b))
	}
	return nil
}

func (c *Conn) targetOf(k kind, tag uint32) *target {
	if r := c.requests[tag]; k == kindReadData && r != nil && !r.writes {
		return &r.target
	}
	if s := c.writes[tag]; k == kindWriteData && s != nil {
		return &s.target
	}
	return nil
}

// snapshot hides the reading of a window from the race detector, since its owner may be writing.
func snapshot(bufs [][]byte) (err error) {
	if race.Enabled {
		defer fault.Catch(&err, fault.Arm())
		for i, b := range bufs {
			bufs[i] = race.Snapshot(b)
		}
	}
	return nil
}

// sendBytes sends the bytes of a transfer in frames, and uses up bufs. The control frame lead goes in one write
// with the first, and done with the last, since on TCP each write may cost the peer a wake-up. begun says that
// lead has gone, and a nil error that done has too.
func (c *Conn) sendBytes(ctx context.Context, k kind, tag uint32, lead []byte, bufs [][]byte, done []byte) (begun bool, err error) {
	out := &c.out
	for more := true; more && err == nil; {
		err = c.beginFrame(ctx)
		if err != nil {
			break
		}
		out.bufs = append(out.bufs, lead, out.head[:])
		first := len(out.bufs)
		out.bufs = vector.Take(out.bufs, bufs, maxChunk)
		size := int(vector.Size(out.bufs[first:]))
		le.PutUint32(out.head[:], prefix(k, size))
		le.PutUint32(out.head[PrefixSize:], tag)
		if k == kindWriteData { // stopServing interrupts the other kind, and so leaves a sender its hook
			out.hook.set(ctx)
		} else if err := snapshot(out.bufs[first:]); err != nil {
			c.dropFrame()
			return begun, err
		}
		if size == 0 {
			out.bufs = out.bufs[:first-1]
		}
		bufs = vector.Skip(bufs, size)
		if len(bufs) == 0 {
			out.bufs, out.ifWhole, more = append(out.bufs, done), len(done), false
		}
		var gone bool
		gone, err = c.write(ctx, false)
		begun, lead = begun || gone, nil
	}
	return begun, err
}
