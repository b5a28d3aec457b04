package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An exposed range has a margin of the trial's own memory on both sides, so that even a
// device that checks nothing gives away nothing else.
const (
	exposedSize   = 64 << 10
	exposedMargin = 4 << 10
)

// An offer tells the witness what to READ. One with no address ends the trial.
type offer struct {
	Address uint64
	Key     uint32
	// Conn is the connection to READ on.
	Conn int
	// Forbidden, if not empty, says why the READ must be refused. That ends the trial.
	Forbidden string
}

// An exposure is a range that is open to READs, in the way that the library would open
// it on this device.
type exposure struct {
	c      *bareConn
	mem    []byte
	region *verbs.Region
	window *verbs.Window // nil on a device without windows
}

func expose(ctx context.Context, c *bareConn) (e *exposure, err error) {
	all := make([]byte, exposedSize+2*exposedMargin)
	e = &exposure{c: c, mem: all[exposedMargin:][:exposedSize]}
	copy(e.mem, pattern(0, exposedSize))
	switch c.limits.Windows {
	case verbs.NoWindows:
		e.region, err = c.register(e.mem, verbs.RemoteRead)
		return e, err
	case verbs.LooseWindows:
		all = e.mem
	case verbs.ExactWindows:
	}
	e.region, err = c.register(all, verbs.LocalWrite|verbs.WindowBind)
	if err != nil {
		return nil, err
	}
	e.window, err = c.qp.NewWindow()
	if err != nil {
		return nil, fmt.Errorf("the device claims memory windows, but allocating one failed: %w", err)
	}
	c.windows = append(c.windows, e.window)
	return e, e.bind(ctx)
}

func (e *exposure) bind(ctx context.Context) error {
	if err := e.c.do(ctx, verbs.SendWR{Op: verbs.OpBind, Buf: e.mem, Region: e.region, Window: e.window}); err != nil {
		return fmt.Errorf("binding a window: %w", err)
	}
	return nil
}

func (e *exposure) offer() offer {
	if e.window == nil {
		return offer{Address: verbs.Address(e.mem), Key: e.region.RKey}
	}
	return offer{Address: verbs.Address(e.mem), Key: e.window.Key}
}

func (e *exposure) kind() string {
	if e.window == nil {
		return "a registration's key"
	}
	return "a window"
}

// revoke returns how it did so.
func (e *exposure) revoke(ctx context.Context) (string, error) {
	c := e.c
	switch {
	case e.window == nil:
		c.regions = slices.DeleteFunc(c.regions, func(r *verbs.Region) bool { return r == e.region })
		return "deregistration", c.ep.Device().Deregister(e.region)
	case c.limits.Invalidates:
		return "invalidation", c.do(ctx, verbs.SendWR{Op: verbs.OpInvalidate, Window: e.window})
	}
	c.windows = nil
	return "deallocation", c.qp.CloseWindow(e.window)
}

// prove has the witness READ the range, so that a refusal later on means something.
func (e *exposure) prove(ctx context.Context) error {
	if err := e.c.tell(ctx, e.offer()); err != nil {
		return err
	}
	return e.c.expect(ctx, goOn)
}

func exposeProven(ctx context.Context, c *bareConn) (*exposure, error) {
	e, err := expose(ctx, c)
	if err != nil {
		return nil, err
	}
	return e, e.prove(ctx)
}

// forbid has the witness try a READ that must fail, and leaves the verdict to it.
func (p *player) forbid(ctx context.Context, o offer, why string) error {
	o.Forbidden = why
	// The refusal can end the connection before this send has completed.
	if err := p.conns[0].tell(ctx, o); err != nil && !errors.Is(err, errLost) {
		return err
	}
	// The witness disconnects once it has its answer.
	if _, err := p.conns[o.Conn].receive(ctx); !errors.Is(err, errLost) {
		return err
	}
	return nil
}

func offerBeyondRange(ctx context.Context, p *player) error {
	e, err := exposeProven(ctx, p.conns[0])
	if err != nil {
		return err
	}
	o := e.offer()
	o.Address++
	p.say("a READ through %s arrived intact, and one that ends a byte past its range was refused", e.kind())
	return p.forbid(ctx, o, "that ends a byte past the range")
}

func offerRevoked(ctx context.Context, p *player) error {
	e, err := exposeProven(ctx, p.conns[0])
	if err != nil {
		return err
	}
	o := e.offer()
	how, err := e.revoke(ctx)
	if err != nil {
		return fmt.Errorf("%s: %w", how, err)
	}
	p.say("a READ through %s was refused after its %s", e.kind(), how)
	return p.forbid(ctx, o, "after "+how)
}

func offerRebound(ctx context.Context, p *player) error {
	c := p.conns[0]
	if c.limits.Windows == verbs.NoWindows || !c.limits.Invalidates {
		p.say("does not apply: no window is bound twice on this device")
		return c.tell(ctx, offer{})
	}
	e, err := exposeProven(ctx, c)
	if err != nil {
		return err
	}
	old := e.offer()
	if _, err := e.revoke(ctx); err != nil {
		return fmt.Errorf("invalidation: %w", err)
	}
	e.window.NextKey()
	if err := e.bind(ctx); err != nil {
		return fmt.Errorf("after an invalidation, %w", err)
	}
	if err := e.prove(ctx); err != nil {
		return err
	}
	p.say("a window was invalidated and bound again; its new key works, and its old one was refused")
	return p.forbid(ctx, old, "with the earlier key of a window that was bound again")
}

func offerToAnother(ctx context.Context, p *player) error {
	c := p.conns[0]
	if !remote.Confines(c.limits) {
		p.warn(unconfined)
		return c.tell(ctx, offer{})
	}
	e, err := exposeProven(ctx, c)
	if err != nil {
		return err
	}
	o := e.offer()
	o.Conn = 1
	p.say("a window's key was refused on another connection")
	return p.forbid(ctx, o, "with the key of another connection")
}

// readOffers is the witness of every trial of keys.
func readOffers(ctx context.Context, p *player) error {
	first := p.conns[0]
	access := verbs.LocalWrite
	if first.limits.IWARP {
		access |= verbs.RemoteWrite
	}
	target, err := first.register(make([]byte, exposedSize), access)
	if err != nil {
		return err
	}
	for {
		var o offer
		if err := first.hear(ctx, &o); err != nil || o.Address == 0 {
			return err
		}
		if o.Conn < 0 || o.Conn >= len(p.conns) {
			return fmt.Errorf("the peer names connection %d of %d", o.Conn, len(p.conns))
		}
		c := p.conns[o.Conn]
		clear(target.Mem)
		err := c.do(ctx, verbs.SendWR{Op: verbs.OpRead, RemoteAddr: o.Address, RemoteKey: o.Key, Buf: target.Mem, Region: target})
		switch {
		case o.Forbidden != "":
			c.ep.Disconnect() // a device need not tell the subject of its refusal
			return judgeRefusal(err, c.limits, o.Forbidden)
		case err != nil:
			return fmt.Errorf("a READ with a valid key failed: %w", err)
		case !bytes.Equal(target.Mem, pattern(0, exposedSize)):
			return fmt.Errorf("a READ: %w", errCorrupt)
		}
		if err := first.send(ctx, goOn); err != nil {
			return err
		}
	}
}

// judgeRefusal does not take a READ that was merely lost for one that was refused.
func judgeRefusal(err error, l verbs.Limits, why string) error {
	var work workError
	completed := errors.As(err, &work)
	switch {
	case err == nil:
		return fmt.Errorf("a READ %s was NOT refused; keys do not protect memory here, so turn READ off with a negative ReadThreshold, and do not call Expose", why)
	case completed && (work.status == verbs.RemoteAccessError || work.status == verbs.RemoteInvalid):
		return nil
	case l.IWARP && (completed || errors.Is(err, errLost)): // iWARP refuses by ending the connection
		return nil
	}
	return fmt.Errorf("a READ %s failed, but not with a refusal: %w", why, err)
}
