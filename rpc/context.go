package rpc

import (
	"context"
	"maps"
	"sync"
	"time"
)

// Metadata is a set of pairs that goes with a call. Keys and values may hold any bytes.
type Metadata map[string]string

type (
	outgoingKey struct{}
	incomingKey struct{}
)

// WithMetadata returns a context whose calls carry md, added to what ctx's carry.
func WithMetadata(ctx context.Context, md Metadata) context.Context {
	merged := Metadata{}
	maps.Copy(merged, outgoingMetadata(ctx))
	maps.Copy(merged, md)
	return context.WithValue(ctx, outgoingKey{}, merged)
}

func outgoingMetadata(ctx context.Context) Metadata {
	md, _ := ctx.Value(outgoingKey{}).(Metadata)
	return md
}

// IncomingMetadata returns what came with the call that a handler's ctx belongs
// to. It is not passed on to the calls that the handler makes.
func IncomingMetadata(ctx context.Context) Metadata {
	if c, ok := ctx.Value(incomingKey{}).(*callContext); ok {
		return c.metadata
	}
	return nil
}

// A callContext is a handler's context. Most handlers never wait on theirs, so it
// makes a real one, with its channel and timer, only when asked. A handler may keep it,
// so it does not point to its serverCall, which is used again.
type callContext struct {
	sizes    sizes // first, for the alignment of its 64-bit atomics
	s        *serverSession
	metadata Metadata
	deadline time.Time

	// mu guards the fields below. returned says that the handler can add no more to held.
	mu                 sync.Mutex
	canceled, returned bool
	held               *holding
	real               context.Context
	stop               context.CancelFunc
}

func (c *callContext) materialize() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real == nil {
		if c.deadline.IsZero() {
			c.real, c.stop = context.WithCancel(context.Background())
		} else {
			c.real, c.stop = context.WithDeadline(context.Background(), c.deadline)
		}
		if c.canceled {
			c.stop()
		}
	}
	return c.real
}

func (c *callContext) cancel() { c.end(false) }

// end cancels the context, and reports whether the call has a holding.
func (c *callContext) end(returned bool) (holds bool) {
	c.mu.Lock()
	c.canceled, c.returned = true, c.returned || returned
	stop, holds := c.stop, c.held != nil
	c.mu.Unlock()
	if stop != nil {
		stop()
	}
	return holds
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *callContext) Done() <-chan struct{}       { return c.materialize().Done() }
func (c *callContext) Err() error                  { return c.materialize().Err() }

func (c *callContext) Value(key any) any {
	switch key {
	case incomingKey{}:
		return c
	case infoKey{}:
		return &c.sizes
	}
	if values := c.s.values; values != nil {
		if v := values.Value(key); v != nil {
			return v
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real == nil {
		return nil
	}
	return c.real.Value(key) // through which a child context finds it, and needs no goroutine
}
