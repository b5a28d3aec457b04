// Package backend names the providers and the pool that a dial or a listener
// uses, and lets tests replace them without a public name.
package backend

import (
	"cmp"

	"github.com/sluice-rdma/sluice/internal/ibv"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/shm"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Set is a provider for each transport, and a pool. A nil field means the default.
type Set struct {
	RDMA, SHM verbs.Provider
	Pool      *pool.Pool
	// Loopback says that RDMA is a stand-in, which can be used on loopback addresses.
	Loopback bool
}

// Or returns s with its nil fields taken from other.
func (s Set) Or(other Set) Set {
	return Set{RDMA: cmp.Or(s.RDMA, other.RDMA), SHM: cmp.Or(s.SHM, other.SHM), Pool: cmp.Or(s.Pool, other.Pool), Loopback: s.Loopback}
}

// OpenRDMA returns the provider of the rdma transport.
func (s Set) OpenRDMA(options verbs.Options) (verbs.Provider, error) {
	if s.RDMA != nil {
		return s.RDMA, nil
	}
	return ibv.Open(options)
}

// OpenSHM returns the provider of the shm transport.
func (s Set) OpenSHM() (verbs.Provider, error) {
	if s.SHM != nil {
		return s.SHM, nil
	}
	return shm.Open()
}

// OpenSHMForTies is OpenSHM for connections that will be tied, which may have another user as their peer.
func (s Set) OpenSHMForTies() (verbs.Provider, error) {
	if s.SHM != nil {
		return s.SHM, nil
	}
	return shm.OpenForTies()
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
