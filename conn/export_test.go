package conn

import (
	"context"
	"net"
	"net/netip"
	"time"
)

// BriefTTL is the shortest lifetime of the negative cache's entries.
const BriefTTL = briefTTL

// A DialEnv is a negative cache and a clock of a test's own.
type DialEnv = dialEnv

// NewDialEnv returns an environment that tries RDMA even for loopback addresses.
func NewDialEnv(now func() time.Time, localDelay, lateAnswer time.Duration) *DialEnv {
	return &dialEnv{now: now, localDelay: localDelay, lateAnswer: lateAnswer, rdmaReaches: func(netip.Addr) bool { return true }}
}

// DialIn is DialContext in env.
func (d *Dialer) DialIn(ctx context.Context, env *DialEnv, network, address string) (net.Conn, error) {
	return d.dial(ctx, env, network, address)
}

// LivenessOf returns the timeout that a keep-alive setting stands for.
var LivenessOf = livenessOf
