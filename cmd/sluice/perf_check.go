package main

import (
	"context"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// checkPair surveys both hosts, and checks the first target that may have more than TCP.
// streamErr is the failure of the measurements so far.
func (o *perfOutput) checkPair(ctx context.Context, in inspector, targets, paths []endpoint, streamErr error) {
	if streamErr != nil {
		o.Checks.add("streams", failed, "%v", streamErr)
	}
	client, _ := takeSurvey(ctx, in.host)
	o.Client = &client

	target := targets[max(0, slices.IndexFunc(targets, func(e endpoint) bool { return e.only != conn.TCP }))]
	control, transport := target, target.only
	if target.only == 0 {
		// The checks must work, and say why, where RDMA does not.
		control.only, transport = conn.TCP, conn.RDMA
		if slices.ContainsFunc(paths, func(e endpoint) bool { return e.address == target.address && e.only == conn.SHM }) {
			transport = conn.SHM
		}
	}
	in.open = control.openControl

	var err error
	o.Server, err = within(ctx, checkTimeout, in.survey)
	switch {
	case err != nil:
		o.Checks.add("server", failed, "%v", err)
	case transport != conn.RDMA:
		o.Checks.add("devices", warning, "not checked, because %v uses none; give an rdma:// address", transport)
	default:
		found, m := in.run(ctx, target.address, "")
		o.Checks, o.Measurements = append(o.Checks, found...), []measurements{m}
	}
}

func (e endpoint) openControl(ctx context.Context) (io.ReadWriteCloser, netip.Addr, error) {
	c, err := e.dial(ctx, conn.Dialer{})
	if err != nil {
		return nil, netip.Addr{}, err
	}
	_ = c.SetDeadline(time.Now().Add(checkTimeout))
	if _, err := greet(c, modeCheck, 1); err != nil {
		reset(c)
		return nil, netip.Addr{}, err
	}
	return c, addrPort(c.RemoteAddr()).Addr(), nil
}
