package rpc

import (
	"context"
	"slices"

	"go.uber.org/atomic"
)

// An Interceptor wraps every call of either form, and every stream from its start to its
// end. It calls next, at most once and before it returns, or else fails the call with its own
// error. [InfoOf] tells it more about the call.
type Interceptor func(ctx context.Context, method string, next func(context.Context) error) error

// chain returns the interceptors as one, with the first outermost, or nil if there are none.
func chain(all []Interceptor) (whole Interceptor) {
	for _, outer := range slices.Backward(all) {
		switch inner := whole; {
		case outer == nil:
		case inner == nil:
			whole = outer
		default:
			whole = func(ctx context.Context, method string, next func(context.Context) error) error {
				return outer(ctx, method, func(ctx context.Context) error { return inner(ctx, method, next) })
			}
		}
	}
	return whole
}

// CallInfo describes a call or a stream at one moment.
type CallInfo struct {
	Stream bool
	// These count the bytes of bodies, before compression. ReplySize is zero until the reply
	// exists. For a stream they sum up the client's and the server's messages so far.
	RequestSize, ReplySize int64
}

type infoKey struct{}

// sizes must be first in its struct, for alignment.
type sizes struct {
	request, reply atomic.Int64
	stream         bool
}

// InfoOf describes the call that the ctx of an interceptor or a handler belongs to. For any
// other context it is zero.
func InfoOf(ctx context.Context) CallInfo {
	if s, ok := ctx.Value(infoKey{}).(*sizes); ok {
		return CallInfo{s.stream, s.request.Load(), s.reply.Load()}
	}
	return CallInfo{}
}
