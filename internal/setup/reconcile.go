package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/probe"
)

// surveyTimeout is how long a wildcard waits to learn that no device is iWARP.
const surveyTimeout = 2 * time.Second

// hostAddrs is replaced by tests.
var hostAddrs = hostaddr.WithZones

var errNoAddress = fmt.Errorf("%w: no usable RDMA device has an address; \"rdma link\" lists the interfaces that have one", syscall.EADDRNOTAVAIL)

// reconcile makes the held bindings the wanted ones. It reports whether requests can arrive,
// and what is missing. After a change to the host, it also checks where each address is.
func (k *Keeper) reconcile(ctx context.Context, changed bool) (serving bool, err error) {
	if k.cfg.Provider == nil {
		k.cfg.Provider, err = k.cfg.Open()
		if err != nil {
			k.cfg.Provider = nil
			return false, err
		}
		k.glance()
	}
	if err := probe.AnyUsable(ctx, k.cfg.Provider); err != nil {
		// What is held stays: it works again when the link does. A probe that fails for a
		// shortage says nothing about it.
		return k.Err() == nil && len(k.bindings()) > 0 && IsShortage(err), err
	}
	wanted, err := k.wanted(ctx)
	if err != nil {
		return len(k.bindings()) > 0, err
	}
	k.drop(func(b *binding) bool { return !slices.Contains(wanted, b.ip) || changed && b.moved() })

	var failure, lasting error
	for _, ip := range wanted {
		switch err := k.hold(ip); {
		case err == nil:
			serving = true
		case errors.Is(err, syscall.EADDRINUSE):
			failure = err
		case mayPass(err):
			failure = cmp.Or(failure, err)
		case !k.byAddress || !errors.Is(err, syscall.EADDRNOTAVAIL):
			lasting = cmp.Or(lasting, err)
		}
	}
	if serving {
		return true, failure
	}
	return false, cmp.Or(failure, lasting, errNoAddress)
}

// wanted returns the addresses to bind. One binding for a wildcard listens on every device,
// so it will do only if none must be left alone.
func (k *Keeper) wanted(ctx context.Context) ([]netip.Addr, error) {
	ip := k.Addr().Addr()
	if ip.IsUnspecified() && !k.byAddress {
		k.byAddress = k.cfg.SomeDevices || k.cfg.NoIWARP && k.mayHaveIWARP(ctx)
	}
	if !k.byAddress {
		return []netip.Addr{ip}, nil
	}
	addrs, err := hostAddrs()
	return slices.DeleteFunc(addrs, func(ip netip.Addr) bool { return ip.IsLoopback() || !k.family.takes(ip) }), err
}

// mayHaveIWARP counts a device that does not answer, unless the wildcard is bound already.
func (k *Keeper) mayHaveIWARP(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	devices, _ := probe.All(ctx, k.cfg.Provider)
	bound := len(k.bindings()) > 0
	return slices.ContainsFunc(devices, func(d probe.Device) bool { return d.Limits.IWARP || d.Err != nil && !bound })
}

// hold binds ip unless it is held, and says why it cannot serve.
func (k *Keeper) hold(ip netip.Addr) error {
	k.mu.Lock()
	b, closed, addr := k.held[ip], k.held == nil, netip.AddrPortFrom(ip, k.addr.Port())
	k.mu.Unlock()
	switch {
	case closed:
		return net.ErrClosed
	case b != nil:
		return b.check()
	}
	b = &binding{ip: ip, cfg: k.cfg, acceptor: k.acceptor, wake: k.wake, closing: make(chan struct{})}
	if err := b.listen(addr, k.family); err != nil {
		return err
	}

	k.mu.Lock()
	closed = k.held == nil
	if !closed {
		k.held[ip], k.addr = b, netip.AddrPortFrom(k.addr.Addr(), b.bound.Addr().Port())
	}
	k.mu.Unlock()
	if closed {
		b.close()
	}
	return nil
}

func (k *Keeper) bindings() []*binding {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Collect(maps.Values(k.held))
}

// drop closes the bindings that unwanted picks, and returns how many are left.
func (k *Keeper) drop(unwanted func(*binding) bool) (left int) {
	for _, b := range k.bindings() {
		if !unwanted(b) {
			left++
			continue
		}
		b.close() // while Close can still find it, and so wait for it
		k.mu.Lock()
		delete(k.held, b.ip)
		k.mu.Unlock()
	}
	return left
}

// IsShortage reports whether err is a passing lack on this host, which says nothing about
// a device or a peer.
func IsShortage(err error) bool {
	lacks := []error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.EINTR}
	return slices.ContainsFunc(lacks, func(lack error) bool { return errors.Is(err, lack) })
}
