package main

import (
	"context"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/sluice-rdma/sluice/rpc"
)

// A tracing makes a span of each call and each stream, and carries its context in the metadata.
type tracing struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
}

// client is a client's [rpc.Interceptor].
func (t tracing) client(ctx context.Context, method string, next func(context.Context) error) error {
	return t.inSpan(ctx, method, trace.SpanKindClient, func(ctx context.Context) error {
		carrier := propagation.MapCarrier{}
		t.propagator.Inject(ctx, carrier)
		return next(rpc.WithMetadata(ctx, rpc.Metadata(carrier)))
	})
}

// server is a server's [rpc.Interceptor].
func (t tracing) server(ctx context.Context, method string, next func(context.Context) error) error {
	ctx = t.propagator.Extract(ctx, propagation.MapCarrier(rpc.IncomingMetadata(ctx)))
	return t.inSpan(ctx, method, trace.SpanKindServer, next)
}

// inSpan covers a stream from its start to its end, because next returns only then.
func (t tracing) inSpan(ctx context.Context, method string, kind trace.SpanKind, next func(context.Context) error) error {
	ctx, span := t.tracer.Start(ctx, method, trace.WithSpanKind(kind))
	defer span.End()
	err := next(ctx)
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
	return err
}
