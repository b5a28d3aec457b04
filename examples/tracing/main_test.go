package main

import (
	"context"
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

// A recorder is a tracer that keeps the spans that have ended, by kind and name.
type recorder struct {
	noop.Tracer
	ended sync.Map
}

type span struct {
	noop.Span
	own, parent trace.SpanContext
	status      codes.Code
	end         func()
}

func (r *recorder) Start(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	config, parent := trace.NewSpanStartConfig(options...), trace.SpanContextFromContext(ctx)
	id := trace.SpanContextFromContext(newTrace(ctx)).SpanID()
	s := &span{own: parent.WithSpanID(id).WithRemote(false), parent: parent}
	s.end = func() { r.ended.Store(config.SpanKind().String()+" "+name, s) }
	return trace.ContextWithSpan(ctx, s), s
}

func (r *recorder) span(t *testing.T, name string) *span {
	t.Helper()
	stored, _ := r.ended.Load(name)
	s, ok := stored.(*span)
	if !ok {
		t.Fatalf("no span %q has ended", name)
	}
	return s
}

func (s *span) SpanContext() trace.SpanContext      { return s.own }
func (s *span) SetStatus(code codes.Code, _ string) { s.status = code }
func (s *span) End(...trace.SpanEndOption)          { s.end() }

func TestHandlersAreInTheClientsTrace(t *testing.T) {
	var out strings.Builder
	ctx := newTrace(t.Context())
	network, host := "tcp", "127.0.0.1"
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		network, host = "rdma", addr
	}
	if err := run(ctx, noop.Tracer{}, network, host, &out); err != nil || strings.Count(out.String(), string(traceID(ctx))) != 3 {
		t.Errorf("got error %v and:\n%swant the trace %s three times", err, &out, traceID(ctx))
	}
}

func TestServerSpansAreChildrenOfClientSpans(t *testing.T) {
	r, ctx := &recorder{}, newTrace(t.Context())
	if err := run(ctx, r, "tcp", "127.0.0.1", io.Discard); err != nil {
		t.Fatal(err)
	}
	for _, method := range []string{"call", "stream"} {
		client, server := r.span(t, "client "+method), r.span(t, "server "+method)
		if !client.parent.Equal(trace.SpanContextFromContext(ctx)) || !server.parent.Equal(client.own.WithRemote(true)) {
			t.Errorf("%s: the client's span is %+v, and the server's %+v", method, client, server)
		}
		if client.status != codes.Unset || server.status != codes.Unset {
			t.Errorf("%s: the statuses are %v and %v", method, client.status, server.status)
		}
	}
}

func TestFailureMarksTheSpan(t *testing.T) {
	r := &recorder{}
	err := tracing{r, propagation.TraceContext{}}.server(t.Context(), "m", func(context.Context) error { return io.EOF })
	if status := r.span(t, "server m").status; err != io.EOF || status != codes.Error {
		t.Errorf("got error %v and status %v", err, status)
	}
}
