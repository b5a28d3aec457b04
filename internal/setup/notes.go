package setup

import (
	"bytes"
	"context"
	"time"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/tie"
)

// Before the stream moves to a path, its two ends can exchange notes on it, in turns and
// the dialer first. One goroutine at a time does that.

// Send sends a note. A failure shows in the next Receive, or to the stream.
func (p *Path) Send(note tie.Note) {
	p.unsent = note
	p.flush()
}

// Probe sends a note as large as a small receive, which takes several packets where the MTU is small.
func (p *Path) Probe() {
	p.Send(tie.Probe(min(p.Peer.Link.SmallSize, link.SmallSize) - link.HeaderSize))
}

func (p *Path) flush() {
	for p.unsent != nil || p.Link.OwesFrame() && p.opened {
		if _, ok := p.Link.Send(link.Signals{Flags: link.FlagSetup}, nil, p.unsent); !ok {
			break
		}
		p.unsent, p.opened = nil, true
	}
	p.Link.Flush()
	p.Link.Repost()
}

// Receive waits for the peer's next note.
func (p *Path) Receive(ctx context.Context) (tie.Note, error) {
	return p.await(ctx, func() bool { return false })
}

// AwaitSent is for a last note that follows another of this end's. It may have had to wait for
// room, and the stream would not send it.
func (p *Path) AwaitSent(ctx context.Context) error {
	if p.unsent == nil {
		return nil
	}
	note, err := p.await(ctx, func() bool { return p.unsent == nil })
	if note != nil {
		return link.Violation("it sent a note out of turn")
	}
	return err
}

// await works the link until a note comes, or done.
func (p *Path) await(ctx context.Context, done func() bool) (tie.Note, error) {
	for armed := false; ; {
		busy := p.Link.Poll()
		note, err := p.takeNote()
		if note != nil || err != nil {
			return note, err
		}
		p.flush()
		switch {
		case done():
			return nil, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case busy:
		case p.Link.Err() != nil:
			return nil, link.Reset(p.Link.Err())
		case !armed:
			p.Link.Arm()
			armed = true
		default:
			p.awaitEvent(ctx)
			armed = false
		}
	}
}

// takeNote leaves the frames after a note to the next call, or to the stream.
func (p *Path) takeNote() (tie.Note, error) {
	var f link.Frame
	for {
		ok, err := p.Link.Next(&f)
		if !ok {
			return nil, err
		}
		if f.Flags&link.FlagSetup == 0 {
			return nil, link.Violation("it sent a frame of the stream before the path was agreed")
		}
		note := bytes.Clone(f.Payload)
		p.Link.Hold(nil)
		if len(note) > 0 {
			return note, nil
		}
	}
}

func (p *Path) awaitEvent(ctx context.Context) {
	p.mu.Lock()
	lost := p.lost
	p.mu.Unlock()
	if lost != nil {
		p.Link.Lose(lost)
		return
	}
	var again <-chan time.Time
	if pause := p.Link.ProbePause(); pause > 0 {
		again = time.After(pause)
	}
	select {
	case <-p.stirred:
	case <-ctx.Done():
	case <-again:
		p.Link.Probe()
	}
}
