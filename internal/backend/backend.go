// Package backend names the provider and the pool that a dial or a listener
// uses, and lets tests replace them without a public name.
package backend

import (
	"context"

	"github.com/sluice-rdma/sluice/internal/ibv"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Set is a provider and a pool. A nil field means the default.
type Set struct {
	RDMA verbs.Provider
	Pool *pool.Pool
	// Loopback says that RDMA is a stand-in, which can be used on loopback addresses.
	Loopback bool
	// Messages says that the connections are package cm's, which must not meet a byte stream's.
	Messages bool
}

// OpenRDMA returns the provider of the rdma transport.
func (s Set) OpenRDMA(options verbs.Options) (verbs.Provider, error) {
	if s.RDMA != nil {
		return s.RDMA, nil
	}
	return ibv.Open(options)
}

// MemoryPool returns the pool that connections take their buffers from.
func (s Set) MemoryPool() *pool.Pool {
	if s.Pool != nil {
		return s.Pool
	}
	return pool.Default()
}

// A Carrier lets a public Config hold a Set without a public field or method:
// the Config embeds it under an unexported alias. Copying the Config copies the Set.
type Carrier struct{ set Set }

func (c *Carrier) backendSet() *Set { return &c.set }

// A Config is a pointer to a struct that embeds a Carrier.
type Config interface{ backendSet() *Set }

// Inject makes cfg use set.
func Inject(cfg Config, set Set) { *cfg.backendSet() = set }

// Of returns the set that cfg uses.
func Of(cfg Config) Set { return *cfg.backendSet() }

type trustKey struct{}

// WithTrust tells the dials under ctx whether their user has set TrustPeers. It goes by the context
// because a program's own function may make the dial.
func WithTrust(ctx context.Context, trustPeers bool) context.Context {
	return context.WithValue(ctx, trustKey{}, trustPeers)
}

// Trusts returns what WithTrust was told.
func Trusts(ctx context.Context) bool { return ctx.Value(trustKey{}) == true }
