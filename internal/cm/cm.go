// Package cm sets up connections: it resolves, connects, listens, accepts and
// rejects, with Sluice's handshake in the private data.
package cm

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/survey"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// handshakeTimeout bounds a handshake on both ends. The kernel alone would wait
// for over a minute.
const handshakeTimeout = 15 * time.Second

// Config is what one end brings to a connection.
type Config struct {
	Provider verbs.Provider
	Queues   rcqp.Config
	Window   int
	// NoIWARP refuses iWARP devices, which share TCP's ports.
	NoIWARP bool
}

// A Link is an established connection whose QP has not been started.
type Link struct {
	QP   *rcqp.QP
	Peer rcqp.Peer
	// Window is the number of bytes that the peer allows at first.
	Window int
	Dialer bool
}

// ErrIWARP says that the device was refused because of Config.NoIWARP.
var ErrIWARP = errors.New("the device is iWARP, which shares TCP's ports; use the network \"rdma\", or leave tcp out of the allowed transports")

func (cfg *Config) checkPort(port verbs.PortInfo, err error) error {
	if err != nil {
		return err
	}
	if cfg.NoIWARP && port.IWARP {
		return ErrIWARP
	}
	return survey.CheckPort(port)
}

func (cfg *Config) params(q *rcqp.QP, readDepth int) verbs.ConnParams {
	h := hello{
		oldest: version, newest: version, window: uint32(cfg.Window),
		peer: rcqp.Peer{RecvDepth: q.RecvDepth(), ReadDepth: readDepth, SmallSize: rcqp.SmallSize, LargeSize: rcqp.LargeSize},
	}
	return verbs.ConnParams{Private: h.encode(), ReadDepth: readDepth}
}

// Abort ends a link that will not be started, and waits for its teardown.
func (l *Link) Abort() {
	l.QP.Lock()
	l.QP.Fail(net.ErrClosed)
	l.QP.Unlock()
	<-l.QP.Destroyed()
}

// detach runs f, which may hang in the kernel, and returns when it ends or ctx
// does. In that case, undo gets a result that comes too late.
func detach[T any](ctx context.Context, f func() (T, error), undo func(T)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result)
	go func() {
		value, err := f()
		select {
		case done <- result{value, err}:
		case <-ctx.Done():
			if err == nil {
				undo(value)
			}
		}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}
