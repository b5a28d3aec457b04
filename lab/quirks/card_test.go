//go:build linux

package quirks

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/device"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

const bodySize = 1<<20 + 4096

func pooled(t *testing.T) []byte {
	b, err := mempool.Get(bodySize)
	must(t, err)
	return b.Bytes()[:bodySize]
}

// client connects to a new server, whose two methods echo.
func client(t *testing.T, cfg rpc.Config) *rpc.Client {
	s := rpc.NewServer(&rpc.ServerConfig{Config: cfg})
	s.HandleFunc("plain", func(_ context.Context, b []byte) ([]byte, error) { return b, nil })
	s.HandleFunc("drop", func(context.Context, []byte) ([]byte, error) { return nil, nil })
	scratch := pooled(t)
	s.HandleBuffers("buffers", func(_ context.Context, r *rpc.Request) (rpc.Response, error) {
		return rpc.Response{Body: [][]byte{scratch}}, r.Pull(0, scratch)
	})
	l, err := listen("rdma", near, conn.Config{})
	must(t, err)
	go func() { _ = s.Serve(l) }()
	c, err := rpc.Dial(t.Context(), "rdma", l.Addr().String(), &rpc.ClientConfig{Config: cfg})
	must(t, err)
	return c
}

func TestWindowsClaimedAndMissing(t *testing.T) {
	t.Parallel()
	if !under(t, "card", "no-windows") {
		return
	}
	list, err := device.List(t.Context())
	if must(t, err); list[0].ConfinesReads {
		t.Error("the device is said to confine READs")
	}
	c := client(t, rpc.Config{TrustPeers: true})
	_, err = c.Call(t.Context(), "drop", noise(bodySize))
	if must(t, err); c.Stats().SentByRead != bodySize {
		t.Errorf("trusted peers did not use READ: %+v", c.Stats())
	}
}

func TestCardMakesNoSlowVerbInASteadyState(t *testing.T) {
	t.Parallel()
	if !under(t, "card") {
		return
	}
	c, body := client(t, rpc.Config{}), noise(bodySize)
	source, target := pooled(t), pooled(t)
	copy(source, body)
	round := func() {
		clear(target)
		reply, err := c.Call(t.Context(), "plain", body)
		must(t, err)
		_, err = c.CallBuffers(t.Context(), "buffers", rpc.Message{Body: [][]byte{source}}, [][]byte{target})
		if must(t, err); !bytes.Equal(reply, body) || !bytes.Equal(target, body) {
			t.Fatal("the bytes differ")
		}
	}
	// Pools grow to the most that was ever needed at once, which depends on timing. So the
	// steady state is the first run of quiet rounds, and a verb for each call never gets there.
	const quietRounds, mostRounds = 3, 15
	slow := func() []string { return calls(t, "reg_mr", "dereg_mr", "alloc_mw", "dealloc_mw", "modify_qp") }
	rounds := 0
	for quiet := 0; quiet < quietRounds; rounds++ {
		before := len(slow())
		round()
		quiet++
		if made := slow()[before:]; len(made) > 0 && rounds >= mostRounds {
			t.Fatalf("round %d still made %q", rounds, made)
		} else if len(made) > 0 {
			quiet = 0
		}
	}
	if s := c.Stats(); s.SentByRead != uint64(2*rounds*bodySize) || s.ReceivedByRead != s.SentByRead {
		t.Errorf("after %d rounds, not all went by READ: %+v", rounds, s)
	}
	awaitCalls(t, len(calls(t, "bind")), "invalidate")
}

func TestCardRefusesARevokedKey(t *testing.T) {
	t.Parallel()
	if !under(t, "card") {
		return
	}
	c := client(t, rpc.Config{})
	_, err := c.Call(t.Context(), "drop", noise(512<<10))
	if must(t, err); len(calls(t, "invalidate")) == 0 {
		t.Fatal("the window was not revoked by invalidation")
	}
	// The owner's disconnect could end the reader's QP before its device has seen the refusal.
	begin(t, "hold-error")
	defer end(t, "hold-error")
	begin(t, "stale-read")
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	_, _ = c.Call(ctx, "drop", nil) // to make the server send
	testenv.Eventually(t, func() error {
		if got := conn.ReadTotals().CompletionErrors; got["remote access error"] == 0 {
			return fmt.Errorf("the READ was not refused: %v", got)
		}
		return nil
	})
}

func TestQueueSettings(t *testing.T) {
	for name, c := range map[string]struct {
		quirks           []string
		dialer, listener time.Duration
		want             []string
	}{
		"software": {nil, 0, 0, []string{"modify_qp timeout=16 retries=6", "modify_qp timeout=16 retries=6"}},
		"card":     {[]string{"card"}, 0, 3 * time.Second, []string{"modify_qp timeout=20 retries=7", "modify_qp timeout=15 retries=7"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if !under(t, c.quirks...) {
				return
			}
			port := serve(t, "rdma", near, conn.Config{AckTimeout: c.listener})
			connect(t, "rdma", "", near+port, conn.Config{AckTimeout: c.dialer})
			if got := calls(t, "modify_qp timeout"); !slices.Equal(got, c.want) {
				t.Errorf("got %q, want %q", got, c.want)
			}
			if got := calls(t, "create_cq"); len(got) < 2 || got[len(got)-2] == got[len(got)-1] {
				t.Errorf("the vectors are not spread: %q", got)
			}
		})
	}
}
