// Package backend names the providers and the pool that a dial or a listener
// uses. Tests replace them through the context, which needs no public name.
package backend

import (
	"cmp"
	"context"

	"github.com/sluice-rdma/sluice/internal/ibv"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/shm"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An Override replaces the defaults with those of its fields that are not nil.
type Override struct {
	RDMA, SHM verbs.Provider
	Pool      *pool.Pool
}

type key struct{}

// ForAll holds where a context carries no Override. Only a test's init sets it.
var ForAll Override

// With returns a context that carries o.
func With(ctx context.Context, o Override) context.Context { return context.WithValue(ctx, key{}, o) }

func from(ctx context.Context) Override {
	o, _ := ctx.Value(key{}).(Override)
	return Override{cmp.Or(o.RDMA, ForAll.RDMA), cmp.Or(o.SHM, ForAll.SHM), o.Pool}
}

// RDMA returns the provider of the rdma transport.
func RDMA(ctx context.Context) (verbs.Provider, error) {
	if p := from(ctx).RDMA; p != nil {
		return p, nil
	}
	return ibv.Open()
}

// SHM returns the provider of the shm transport.
func SHM(ctx context.Context) (verbs.Provider, error) {
	if p := from(ctx).SHM; p != nil {
		return p, nil
	}
	return shm.Open()
}

// Pool returns the pool that connections take their buffers from.
func Pool(ctx context.Context) *pool.Pool {
	if p := from(ctx).Pool; p != nil {
		return p
	}
	return pool.Default()
}
