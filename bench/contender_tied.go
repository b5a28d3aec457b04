package main

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// Tied connections, to set beside the untied ones of sluice-shm and sluice-rdma. On RDMA
// they keep each payload for replay. There the network is "sluice", which also suits iWARP.
func init() {
	for _, on := range []struct {
		fabric, network string
		transport       conn.Transport
	}{{fabricSHM, "tcp", conn.SHM}, {fabricRDMA, "sluice", conn.RDMA}} {
		cfg := conn.Config{Transports: []conn.Transport{on.transport, conn.TCP}}
		listen := func(network, address string) (net.Listener, error) {
			return (&conn.ListenConfig{Config: cfg}).Listen(context.Background(), network, address)
		}
		dialer := conn.Dialer{Config: cfg, FallbackDelay: 5 * time.Second}
		dial := func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			if own := c.(*conn.Conn); !own.Info().Tied {
				_ = c.Close()
				return nil, fmt.Errorf("the connection is on %v, and not tied: %v", own.Transport(), own.Fallbacks())
			}
			return steadyConn{c.(*conn.Conn)}, nil
		}
		contenders = append(contenders, &contender{
			name: "sluice-tied-" + on.fabric, fabric: on.fabric,
			runs: runsOverConn, program: connProgram(on.network, listen, dial),
		})
	}
}

// A steadyConn fails its Close if it has changed its path, since its figures are then partly TCP's.
type steadyConn struct{ *conn.Conn }

func (c steadyConn) Close() error {
	info, err := c.Info(), c.Conn.Close()
	if info.Switches > 0 {
		return fmt.Errorf("the connection left its fast path during the measurement: %+v", info)
	}
	return err
}
