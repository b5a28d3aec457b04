//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"net/netip"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// rnrRetryCount is zero because credits make receiver-not-ready impossible,
// and a retry would only turn a bug into a stall of 655 ms.
const rnrRetryCount = 0

type endpoint struct {
	cmID
	dev           *device
	port          int
	local, remote netip.AddrPort
	ackTimeout    time.Duration
	resolved      chan error // the outcome of each step of Resolve

	compChannel *ibv_comp_channel
	compFile    *fdwatch.File // owns the descriptor of compChannel
	cq          *ibv_cq
	qp          *qp

	// handlerMu guards handler, deaf and cqEvents. The goroutine that connections share takes
	// it, so it is never held across a call that waits.
	handlerMu sync.Mutex
	handler   verbs.Handler
	// deaf says that completion events are no longer read.
	deaf bool
	// cqEvents is laid out by CreateCQ.
	cqEvents cqEvents

	// accepting is set from Accept until the first sign that the peer is connected.
	accepting   atomic.Bool
	established atomic.Bool
	peerLeft    atomic.Bool
	// postponed says that the peer is to be told later; see linkdown.go.
	postponed bool
}

// locate notes the device and the addresses, once the id has them, and sets what
// depends on the device.
func (e *endpoint) locate(p provider) error {
	e.local, e.remote = fromSockaddr(&e.id.src), fromSockaddr(&e.id.dst)
	dev, err := p.deviceOf(e.id, e.local.Addr())
	if err != nil {
		return err
	}
	if err := dev.enter(); err != nil {
		return err
	}
	e.dev, e.port, e.ackTimeout = dev, int(e.id.port_num), p.options.AckTimeout
	e.setAckTimeout() // before the route is resolved, so that the request carries it
	return nil
}

// release frees the id, and lets go of the device.
func (e *endpoint) release() {
	hadID := e.id != nil
	e.close()
	if hadID && e.dev != nil {
		e.dev.leave()
	}
}

func (e *endpoint) Device() verbs.Device       { return e.dev }
func (e *endpoint) LocalAddr() netip.AddrPort  { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort { return e.remote }

func (e *endpoint) Port() (verbs.PortInfo, error) {
	port, err := queryPort(e.dev.ctx, e.port)
	if err == nil && e.softRoCE() && carrierLost(port.Device) {
		port.State = verbs.PortDown
	}
	return port, err
}

func (e *endpoint) cmEvent(ev cmEvent) {
	switch ev.kind {
	case _RDMA_CM_EVENT_ADDR_RESOLVED, _RDMA_CM_EVENT_ROUTE_RESOLVED:
		e.stepDone(nil)
	case _RDMA_CM_EVENT_ADDR_ERROR, _RDMA_CM_EVENT_ROUTE_ERROR:
		e.stepDone(ev.cause())
	case _RDMA_CM_EVENT_ESTABLISHED:
		e.accepting.Store(false)
		e.established.Store(true)
		e.deliver(verbs.Event{Kind: verbs.Established, Private: ev.params.Private})
	case _RDMA_CM_EVENT_REJECTED:
		e.peerLeft.Store(true)
		e.deliver(verbs.Event{Kind: verbs.Rejected, Private: ev.params.Private, Err: ev.cause()})
	case _RDMA_CM_EVENT_UNREACHABLE, _RDMA_CM_EVENT_CONNECT_ERROR:
		// Later on it means only that the neighbour table has changed, as it does when
		// one ARP request goes unanswered. A path that is dead fails by itself.
		if !e.established.Load() {
			e.deliver(verbs.Event{Kind: verbs.Unreachable, Err: ev.cause()})
		}
	case _RDMA_CM_EVENT_DISCONNECTED:
		e.peerLeft.Store(true)
		e.deliver(verbs.Event{Kind: verbs.Disconnected, Err: verbs.ErrDisconnected})
	case _RDMA_CM_EVENT_DEVICE_REMOVAL, channelBroken:
		e.stepDone(ev.cause())
		e.deliver(verbs.Event{Kind: verbs.Fatal, Err: ev.cause()})
	}
}

func (e *endpoint) stepDone(err error) {
	select {
	case e.resolved <- err:
	default:
	}
}

func (e *endpoint) currentHandler() verbs.Handler {
	e.handlerMu.Lock()
	defer e.handlerMu.Unlock()
	return e.handler
}

func (e *endpoint) deliver(ev verbs.Event) {
	if h := e.currentHandler(); h != nil {
		h.Event(ev)
	}
}

// dataArrived makes up for a lost last message of the handshake, which the kernel
// would ask for again only after four seconds.
func (e *endpoint) dataArrived() {
	if !e.accepting.Swap(false) {
		return
	}
	go func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if !e.closed {
			_ = lib("rdma_notify").try(e.id, _IBV_EVENT_COMM_EST)
		}
	}()
}

func (e *endpoint) CreateCQ(depth int) (int, error) {
	if e.compFile == nil {
		if err := e.openCompChannel(); err != nil {
			return 0, err
		}
	}
	cq, err := create[ibv_cq](lib("ibv_create_cq"), e.dev.ctx, depth, nil, e.compChannel, e.dev.nextVector())
	if cq == nil { // a driver may find no interrupt for a vector that it offers
		cq, err = create[ibv_cq](lib("ibv_create_cq"), e.dev.ctx, depth, nil, e.compChannel, 0)
	}
	if cq == nil {
		return 0, err
	}
	if err := e.dev.adopt(unsafe.Pointer(cq), e); err != nil {
		_ = lib("ibv_destroy_cq").try(cq)
		return 0, err
	}
	e.cq = cq
	e.handlerMu.Lock()
	defer e.handlerMu.Unlock()
	e.cqEvents.layOut(e.compChannel, cq)
	return int(cq.cqe), nil
}

func (e *endpoint) openCompChannel() error {
	channel, err := create[ibv_comp_channel](lib("ibv_create_comp_channel"), e.dev.ctx)
	if channel == nil {
		return err
	}
	e.compChannel = channel
	e.compFile, err = fdwatch.Open(int(channel.fd), e.cqEvent, e.takeCQEvent)
	if err != nil {
		_ = lib("ibv_destroy_comp_channel").try(channel)
		e.compChannel = nil
	}
	return err
}

// takeCQEvent reads one event, if there is one. Each raises its own edge.
func (e *endpoint) takeCQEvent() bool {
	e.handlerMu.Lock()
	defer e.handlerMu.Unlock()
	if e.deaf || !e.cqEvents.take() {
		return false
	}
	e.dataArrived()
	return true
}

// stopEvents ends the reading of both kinds of event.
func (e *endpoint) stopEvents() {
	e.handlerMu.Lock()
	e.deaf = true
	e.handlerMu.Unlock()
	e.silence()
}

func (e *endpoint) cqEvent(bool) {
	if !e.takeCQEvent() {
		return
	}
	if h := e.currentHandler(); h != nil {
		h.Completions()
	}
}

func (e *endpoint) CreateQP(want verbs.Caps, h verbs.Handler) (verbs.QP, verbs.Caps, error) {
	attr := ibv_qp_init_attr{
		send_cq: e.cq, recv_cq: e.cq, qp_type: _IBV_QPT_RC,
		max_send_wr: uint32(want.SendDepth), max_recv_wr: uint32(want.RecvDepth),
		max_send_sge: 1, max_recv_sge: 1, max_inline_data: uint32(want.InlineSize),
	}
	if err := lib("rdma_create_qp").do(e.id, e.dev.pd, &attr); err != nil {
		return nil, verbs.Caps{}, err
	}
	e.qp = newQP(e.id.qp, e.cq, e.dev, e.compFile)
	e.handlerMu.Lock()
	e.handler = h
	e.handlerMu.Unlock()
	_ = e.dev.adopt(unsafe.Pointer(e.id.qp), e) // only a device's first object can fail, and the CQ came before
	return e.qp, verbs.Caps{
		SendDepth:  int(attr.max_send_wr),
		RecvDepth:  int(attr.max_recv_wr),
		InlineSize: min(int(attr.max_inline_data), maxInlineSize),
	}, nil
}

func (e *endpoint) connParam(p verbs.ConnParams) *rdma_conn_param {
	return &rdma_conn_param{
		private_data: unsafe.SliceData(p.Private), private_data_len: uint8(len(p.Private)),
		responder_resources: uint8(p.ReadDepth), initiator_depth: uint8(p.ReadDepth),
		retry_count: retryCount(e.dev.limits), rnr_retry_count: rnrRetryCount,
	}
}

// Connect holds signals back. Soft-iWARP waits here for a TCP connect, and after any signal
// a second try finds its own port taken.
func (e *endpoint) Connect(p verbs.ConnParams) error {
	var most, before unix.Sigset_t
	lib("sigfillset").call(&most)
	lib("sigdelset").call(&most, unix.SIGSEGV) // so that Go can still report a crash
	lib("sigdelset").call(&most, unix.SIGBUS)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	lib("pthread_sigmask").call(unix.SIG_BLOCK, &most, &before)
	defer lib("pthread_sigmask").call(unix.SIG_SETMASK, &before, nil)
	return lib("rdma_connect").do(e.id, e.connParam(p))
}

func (e *endpoint) Accept(p verbs.ConnParams) error {
	// Devices report early data only in a state that rdma_accept has already left, so
	// the first completion has to tell. If arming fails, the kernel's retry remains.
	if !e.dev.limits.IWARP && e.cq != nil {
		e.accepting.Store(true)
		_ = function{address: e.cq.context.req_notify_cq}.try(e.cq, 0)
	}
	return lib("rdma_accept").do(e.id, e.connParam(p))
}

func (e *endpoint) Reject(private []byte) error {
	return lib("rdma_reject").do(e.id, unsafe.SliceData(private), len(private))
}

// Disconnect ignores failures, which mean that there was nothing left to end.
func (e *endpoint) Disconnect() {
	e.stopEvents()
	if e.qp == nil {
		return
	}
	e.postponed = e.postponed || e.linkInDoubt()
	if !e.postponed {
		// A success has failed the QP, except on iWARP, where that left it working.
		if lib("rdma_disconnect").try(e.id) == 0 && !e.dev.limits.IWARP {
			return
		}
	}
	attr := ibv_qp_attr{qp_state: _IBV_QPS_ERR}
	_ = lib("ibv_modify_qp").try(e.id.qp, &attr, _IBV_QP_STATE)
}

func (e *endpoint) Destroy() (err error) {
	e.stopEvents()
	if e.qp != nil {
		// rdma_destroy_qp would hide a failure.
		e.dev.disown(unsafe.Pointer(e.id.qp))
		err = e.dev.destroy(lib("ibv_destroy_qp"), e.id.qp)
		e.id.qp = nil
		e.qp = nil
	}
	if e.cq != nil {
		e.dev.disown(unsafe.Pointer(e.cq))
		_ = e.dev.destroy(lib("ibv_destroy_cq"), e.cq)
		e.cq = nil
	}
	if e.compChannel != nil {
		e.compFile.Close()
		e.compChannel.fd = -1 // or the library would close it a second time
		_ = lib("ibv_destroy_comp_channel").try(e.compChannel)
		e.compChannel = nil
	}
	if e.postponed {
		e.closeWhenLinkIsUp()
	} else {
		e.release()
	}
	return err
}
