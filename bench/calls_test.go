package main

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/atomic"
)

func needsRDMA(t *testing.T) (host string) {
	if host = os.Getenv("RDMA_ADDR"); host == "" {
		t.Skip("only RDMA has READ")
	}
	return host
}

func TestThresholdWorkloads(t *testing.T) {
	needsRDMA(t)
	out, err := bench(t, append(smokeArgs(), "-workloads", "threshold-.*-128k")...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, map[string]int{"sluice-rpc-read": 2, "sluice-rpc-stream": 2})
}

func TestStreamedBodiesDoNotPassForRead(t *testing.T) {
	host := needsRDMA(t)
	w := &workload{kind: kindPull, size: 1 << 20, calls: callWorkload{callers: 1, buffers: true}}
	for threshold, want := range map[int64]string{-1: "which is off", 2 << 20: "were streamed"} {
		s := sluiceRPC{fabricRDMA, threshold}
		l, err := s.serve(w, host)
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		c, err := s.connect(t.Context(), w, l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		err = c.verify()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ReadThreshold %d: got %v, want %q", threshold, err, want)
		}
	}
}

func TestCallersShareEveryOperation(t *testing.T) {
	for _, n := range []int{3, 100} {
		var calls atomic.Int64
		w := &workload{size: 1, calls: callWorkload{callers: 7}}
		c := newCallClient(w, io.NopCloser(nil), func() caller {
			return func(bool) error { calls.Inc(); return nil }
		})
		times := slices.Repeat([]time.Duration{-1}, n)
		if err := c.run(n, times); err != nil || calls.Load() != int64(n) || slices.Contains(times, -1) {
			t.Errorf("%d operations made %d calls, with times %v and error %v", n, calls.Load(), times, err)
		}
	}
}

func TestVerifyNoticesWrongEcho(t *testing.T) {
	w := &workload{size: 64, calls: callWorkload{callers: 2}}
	c := newCallClient(w, io.NopCloser(nil), func() caller {
		return echoCaller(w.size, func(req []byte) ([]byte, error) { return append([]byte{req[0] ^ 1}, req[1:]...), nil })
	})
	err := c.verify()
	if !errors.Is(err, errEchoDiffers) {
		t.Fatalf("got %v, want a mismatch", err)
	}
}
