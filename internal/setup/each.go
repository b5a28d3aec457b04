package setup

import (
	"cmp"
	"context"
	"net/netip"
	"time"
)

const (
	// HeadStart is how long package net dials a name's first family alone.
	HeadStart = 300 * time.Millisecond
	// leastShare is the least time that an address gets, if the deadline leaves that much.
	leastShare = 2 * time.Second
)

// DialEach dials the addresses of one name as package net does. Those of one family take
// turns, each with its share of the deadline, and the other family joins in after headStart.
// The error is the first address's. discard gets a connection that came second.
func DialEach[C any](ctx context.Context, targets []netip.AddrPort, headStart time.Duration,
	dial func(context.Context, netip.AddrPort) (C, error), discard func(C),
) (C, error) {
	var first, second []netip.AddrPort
	for _, target := range targets {
		if target.Addr().Is4() == targets[0].Addr().Is4() {
			first = append(first, target)
		} else {
			second = append(second, target)
		}
	}
	if len(second) == 0 {
		return dialInTurn(ctx, first, dial)
	}
	if deadline, bounded := ctx.Deadline(); bounded {
		headStart = min(headStart, max(HeadStart, time.Until(deadline)/2))
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type outcome struct {
		c   C
		err error
	}
	outcomes, firstFailed := make(chan outcome, 2), make(chan struct{})
	var firstErr error
	go func() {
		c, err := dialInTurn(ctx, first, dial)
		if err != nil {
			firstErr = err
			close(firstFailed)
		}
		outcomes <- outcome{c, err}
	}()
	go func() {
		select {
		case <-time.After(headStart):
		case <-firstFailed:
		case <-ctx.Done():
			outcomes <- outcome{err: ctx.Err()}
			return
		}
		c, err := dialInTurn(ctx, second, dial)
		outcomes <- outcome{c, err}
	}()

	o := <-outcomes
	if o.err == nil {
		go func() {
			if late := <-outcomes; late.err == nil {
				discard(late.c)
			}
		}()
		return o.c, nil
	}
	o = <-outcomes
	if o.err != nil {
		return o.c, firstErr
	}
	return o.c, nil
}

func dialInTurn[C any](ctx context.Context, targets []netip.AddrPort, dial func(context.Context, netip.AddrPort) (C, error)) (c C, first error) {
	for i, target := range targets {
		ended := ctx.Err() != nil
		share, cancel := withShare(ctx, len(targets)-i)
		c, err := dial(share, target)
		cancel()
		if err == nil || ended {
			return c, err
		}
		first = cmp.Or(first, err)
	}
	return c, first
}

// withShare gives the first of n addresses its part of the time that is left.
func withShare(ctx context.Context, n int) (context.Context, context.CancelFunc) {
	deadline, bounded := ctx.Deadline()
	if !bounded || n == 1 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, max(time.Until(deadline)/time.Duration(n), leastShare))
}
