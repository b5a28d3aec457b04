//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// These are in milliseconds. If a neighbour answers before the kernel has queued the question, the
// kernel notices only when its time is up. So the first try is brief, and the second has no such race.
const (
	briefTimeout   = 20
	resolveTimeout = 4000
)

func (p provider) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	for timeout := briefTimeout; ; timeout = resolveTimeout {
		e := &endpoint{resolved: make(chan error, 2)}
		err := e.resolve(ctx, p, local, remote, timeout)
		if err == nil {
			return e, nil
		}
		e.release()
		if timeout != briefTimeout || !errors.Is(err, syscall.ETIMEDOUT) {
			return nil, err
		}
	}
}

func (e *endpoint) resolve(ctx context.Context, p provider, local, remote netip.AddrPort, timeout int) error {
	dst, err := toSockaddr(remote)
	if err != nil {
		return err
	}
	var src *sockaddr_storage
	if local.IsValid() {
		src, err = toSockaddr(local)
		if err != nil {
			return err
		}
	}
	src = p.withTrafficClass(src, dst)
	if err := p.scout(local.Addr(), remote.Addr()); err != nil {
		return err
	}
	if err := e.create(_RDMA_PS_TCP); err != nil {
		return err
	}
	if err := p.setTrafficClass(&e.cmID); err != nil {
		return err
	}
	await := func(call string, errno syscall.Errno) error {
		var err error = errno
		if errno == 0 {
			select {
			case err = <-e.resolved:
			case <-ctx.Done():
				return ctx.Err()
			}
			if err == nil {
				return nil
			}
		}
		if errors.Is(err, syscall.EADDRINUSE) {
			return callError(call, err)
		}
		return noPath(remote.Addr(), callError(call, err))
	}
	// Reading an event writes to the id, so it must not overlap these calls.
	errno := lib("rdma_resolve_addr").try(e.id, src, dst, timeout)
	if err := e.follow(e.cmEvent); err != nil {
		return err
	}
	if err := await("rdma_resolve_addr", errno); err != nil {
		return err
	}
	if err := e.locate(p); err != nil {
		return err
	}
	e.mu.Lock()
	errno = lib("rdma_resolve_route").try(e.id, resolveTimeout)
	e.mu.Unlock()
	return await("rdma_resolve_route", errno)
}

func noPath(remote netip.Addr, cause error) error {
	return orShortage(fmt.Errorf("%w: no RDMA path leads to %s (%w); check that the host is up, and that the route to it uses an interface that \"rdma link\" lists",
		syscall.EHOSTUNREACH, remote, cause))
}

// scout looks at the device that a dial would use. If its GUID is 0, most versions of
// librdmacm crash as they resolve an address, whereas a bind only leaves the id with no
// device. The dial's own id stays unbound, so that it can share a port with dials to
// other peers.
func (p provider) scout(local, remote netip.Addr) (err error) {
	if !local.IsValid() || local.Unmap().IsUnspecified() {
		local, err = sourceFor(remote)
		if err != nil {
			return noPath(remote, err)
		}
	}
	if local.IsLoopback() {
		return noPath(remote, errors.New("RDMA has no loopback address"))
	}
	var c cmID
	defer c.close()
	err = c.attach(local)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		return noPath(remote, fmt.Errorf("no RDMA device has the address %s", local))
	}
	if err != nil {
		return err
	}
	return p.check(c.id, local)
}

// sourceFor asks the routing table, and sends nothing.
func sourceFor(remote netip.Addr) (netip.Addr, error) {
	const anyPort = 9
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(remote.Unmap(), anyPort)))
	if err != nil {
		return netip.Addr{}, errors.Unwrap(err) // without the talk of UDP
	}
	defer c.Close()
	return c.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}
