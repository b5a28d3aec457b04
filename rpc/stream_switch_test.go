//go:build linux

package rpc

import (
	"errors"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestStreamOutlivesItsPaths(t *testing.T) {
	p, cfg := newTiedPair(t), readConfig()
	cfg.Checksum = true
	l := fabric.listener(t, fabric.anyPort)
	s := serveOn(t, tiedListener{l, p}, &ServerConfig{Config: cfg})
	s.HandleStream("echo-stream", echoStream)
	c := NewClient(p.carry(fabric.connect(t, l.Addr().String()), 0), &ClientConfig{Config: cfg})
	defer c.Close()
	st := openStream(t.Context(), t, c, "echo-stream")
	sizes := append(repeated(50, 100), 300*kib, 5, 300*kib, chunkSize)
	for round := range 4 {
		before := c.Stats().ReceivedByRead
		must(t, echoPatterns(st, sizes...))
		if c.Stats().ReceivedByRead == before {
			t.Fatalf("path %d carried no READ", round)
		}
		// Either a READ fails, or the path does with messages on their way.
		victim := p.endpoint(round % 2)
		if round < 2 {
			victim.FailReads()
		}
		must(t, sendPatterns(st, sizes...))
		during := start(func() error { return recvPatterns(st, sizes...) })
		if round >= 2 {
			victim.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")})
		}
		p.awaitPath(true)
		must(t, await(t, during))
		p.restore()
	}
	must(t, st.CloseSend())
	wantEOF(t, recvError(st))
}
