//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"net/netip"
	"sync"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

type listener struct {
	cmID
	provider provider
	addr     netip.AddrPort
	// ipv4 is the other half of a listener on both families. One id would do for
	// RoCE, but Soft-iWARP loses the IPv4 requests that come to an IPv6 id.
	ipv4 *listener
}

func (p provider) Bind(addr netip.AddrPort, v6only bool) (verbs.Listener, error) {
	if err := p.allowAddress(addr.Addr()); err != nil {
		return nil, err
	}
	l := &listener{provider: p}
	err := l.open(addr)
	if err == nil && addr.Addr() == netip.IPv6Unspecified() && !v6only {
		l.ipv4 = &listener{provider: p}
		err = l.ipv4.open(netip.AddrPortFrom(netip.IPv4Unspecified(), l.addr.Port()))
	}
	if err != nil {
		_ = l.Close()
		return nil, err
	}
	return l, nil
}

func (l *listener) open(addr netip.AddrPort) error {
	if err := l.create(_RDMA_PS_TCP); err != nil {
		return err
	}
	if err := l.provider.setTrafficClass(&l.cmID); err != nil {
		return err
	}
	// Left alone, the option follows a setting of the host.
	oneFamily := int32(1)
	if err := lib("rdma_set_option").do(l.id, _RDMA_OPTION_ID, _RDMA_OPTION_ID_AFONLY, &oneFamily, unsafe.Sizeof(oneFamily)); err != nil {
		return err
	}
	if err := l.bind(addr); err != nil {
		return err
	}
	l.addr = fromSockaddr(&l.id.src)
	if ip := l.addr.Addr(); ip.IsUnspecified() || ip.IsLoopback() {
		return nil
	}
	_, err := l.provider.deviceOf(l.id, addr.Addr())
	return err
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Port() (verbs.PortInfo, bool, error) {
	if l.id.verbs == nil {
		return verbs.PortInfo{}, false, nil
	}
	port, err := queryPort(l.id.verbs, int(l.id.port_num))
	return port, true, err
}

func (l *listener) Listen(h verbs.ListenHandler) error {
	failed := new(sync.Once)
	if err := l.listen(h, failed); err != nil || l.ipv4 == nil {
		return err
	}
	return l.ipv4.listen(h, failed)
}

func (l *listener) listen(h verbs.ListenHandler, failed *sync.Once) error {
	// Zero asks for the largest backlog, which counts only unread events.
	if err := lib("rdma_listen").do(l.id, 0); err != nil {
		return err
	}
	return l.follow(func(ev cmEvent) {
		switch ev.kind {
		case _RDMA_CM_EVENT_CONNECT_REQUEST:
			l.request(ev, h)
			// This event was read by luck, and no request can be served.
			if err := checkIdentity(); err != nil {
				failed.Do(func() { h.Failed(err) })
			}
		case _RDMA_CM_EVENT_DEVICE_REMOVAL, _RDMA_CM_EVENT_ADDR_CHANGE, channelBroken:
			failed.Do(func() { h.Failed(ev.cause()) })
		}
	})
}

// request does not leave the migration to another goroutine, because the new id
// must leave the listener's channel before that is read again or closed.
func (l *listener) request(ev cmEvent, h verbs.ListenHandler) {
	e := &endpoint{cmID: cmID{id: ev.id}}
	err := e.openChannel()
	if err == nil {
		err = lib("rdma_migrate_id").do(e.id, e.channel)
	}
	if err != nil {
		e.close() // which rejects the request
		h.Dropped(err)
		return
	}
	go func() { // opening a device may hang
		err := e.locate(l.provider)
		if err == nil {
			err = e.follow(e.cmEvent)
		}
		if err != nil {
			e.release()
			h.Dropped(err)
			return
		}
		h.Request(e, ev.params)
	}()
}

func (l *listener) Close() error {
	l.close()
	if l.ipv4 != nil {
		l.ipv4.close()
	}
	return nil
}
