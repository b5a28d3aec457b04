//go:build linux

package rpc

import (
	"context"
	"errors"
	"testing"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A breakablePair is a client and a server, each with a device whose paths a test fails.
type breakablePair struct {
	t       *testing.T
	s       *service
	c       *Client
	devices [2]*faulty.Provider
	ends    [2]*session
	paths   [2]*rc.Path
}

func newBreakablePair(t *testing.T) *breakablePair {
	p, cfg := &breakablePair{t: t}, readConfig()
	cfg.Checksum = true
	var on [2]carrier
	for i := range on {
		p.devices[i] = faulty.Wrap(testenv.RDMA().Provider(t), faulty.Profile{})
		on[i] = carrierOn(testenv.RDMA(), conn.Config{}, backend.Set{RDMA: p.devices[i]})
	}
	p.s = on[1].serve(t, &ServerConfig{Config: cfg})
	p.c = on[0].fixedClient(t, p.s.address, cfg)
	client := p.c.current.Load()
	p.ends = [2]*session{&client.session, &p.s.session(t, client.conn.LocalAddr()).session}
	return p
}

func (p *breakablePair) endpoint(side int) *faulty.Endpoint {
	all := p.devices[side].Endpoints()
	return all[len(all)-1]
}

func (p *breakablePair) awaitNewPath() {
	for side, end := range p.ends {
		until(p.t, "the connection has a new path", func() bool { return end.readPath() != nil && end.readPath() != p.paths[side] })
		p.paths[side] = end.readPath()
	}
}

func TestCallsOutliveTheirPaths(t *testing.T) {
	t.Parallel()
	size := 2*mib + 5
	if testenv.InVM() {
		size = 300 * kib
	}
	p := newBreakablePair(t)
	s, c := p.s, p.c
	var calls, runs atomic.Int32
	s.HandleFunc("plain", func(ctx context.Context, req []byte) ([]byte, error) {
		runs.Inc()
		return echo(ctx, req)
	})
	s.HandleBuffers("buffers", func(ctx context.Context, req *Request) (Response, error) {
		runs.Inc()
		return echoBuffers(ctx, req)
	})
	callBoth := func() error {
		first := int64(calls.Add(2))
		plain := startCall(patient(t), c, "plain", patterned(first, size))
		return errors.Join(roundTripBuffers(patient(t), c, "buffers", patterned(first+1, size)), <-plain)
	}
	byRead := func() uint64 { return c.Stats().ReceivedByRead + s.Stats().ReceivedByRead }

	for round := range 4 {
		p.awaitNewPath()
		before := byRead()
		must(t, callBoth())
		if byRead() == before {
			t.Fatalf("path %d carried no READ", round)
		}
		// Either a READ fails, or the path does while offers and READs are on their way.
		victim := p.endpoint(round % 2)
		if round < 2 {
			victim.FailFullReads()
		}
		before = byRead()
		during := start(callBoth)
		if round >= 2 {
			until(t, "a body is moving", func() bool { return byRead() != before })
			victim.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")})
		}
		must(t, errors.Join(await(t, during), callBoth()))
	}
	if runs.Load() != calls.Load() || c.Stats().ReadFallbacks == 0 || s.Stats().ReadFallbacks == 0 {
		t.Errorf("%d calls ran %d times, with %d and %d pieces streamed", calls.Load(), runs.Load(), c.Stats().ReadFallbacks, s.Stats().ReadFallbacks)
	}
}

func TestStreamOutlivesItsPaths(t *testing.T) {
	t.Parallel()
	p := newBreakablePair(t)
	p.s.HandleStream("echo-stream", echoStream)
	st := openStream(t.Context(), t, p.c, "echo-stream")
	sizes := append(repeated(50, 100), 300*kib, 5, 300*kib, chunkSize)
	for round := range 4 {
		p.awaitNewPath()
		before := p.c.Stats().ReceivedByRead
		must(t, echoPatterns(st, sizes...))
		if p.c.Stats().ReceivedByRead == before {
			t.Fatalf("path %d carried no READ", round)
		}
		// Either a READ fails, or the path does with messages on their way.
		victim := p.endpoint(round % 2)
		if round < 2 {
			victim.FailFullReads()
		}
		must(t, sendPatterns(st, sizes...))
		during := start(func() error { return recvPatterns(st, sizes...) })
		if round >= 2 {
			victim.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")})
		}
		must(t, await(t, during))
	}
	must(t, st.CloseSend())
	wantEOF(t, recvError(st))
}
