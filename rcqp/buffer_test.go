package rcqp_test

import (
	"context"
	"net"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rcqp"
)

func filled(t *testing.T, q *rcqp.QP, size int) rcqp.Buffer {
	t.Helper()
	buf, err := q.NewBuffer(size)
	noError(t, err)
	if got := buf.Bytes(); got == nil || len(got) != size || cap(got) != size {
		t.Fatalf("a buffer for %d bytes has %d, and room for %d", size, len(got), cap(got))
	}
	copy(buf.Bytes(), pattern(size))
	return buf
}

// warmUp sends buffers until one goes with no copy. That takes registered memory, and for
// a large one large receives, which both follow traffic.
func (on fabric) warmUp(t *testing.T, a, b *rcqp.QP, size int) {
	t.Helper()
	await(t, "a send with no copy", func() bool {
		buf := filled(t, a, size)
		on.watch(buf.Bytes())
		noError(t, a.SendBuffer(patient(t), buf, size))
		expect(t, b, pattern(size))
		return on.device == nil || on.inPlace.Load() > 0
	})
}

func TestBuffersOfEverySize(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		for _, size := range []int{0, 1, 256, 257, 5000, rc.FrameSize, rc.FrameSize + 1, 300_000} {
			for _, n := range []int{size, size / 2, 0} {
				noError(t, a.SendBuffer(patient(t), filled(t, a, size), n))
				expect(t, b, pattern(size)[:n])
			}
		}
	})
}

func TestBuffersGoWithNoCopy(t *testing.T) {
	on := onRDMA(t)
	a, b := on.pair(t, cm.Config{})
	for _, size := range []int{257, rc.FrameSize} {
		on.warmUp(t, a, b, size)
	}
}

func TestStaleBuffers(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		testenv.CheckLeaks(t)
		a, b := on.pair(t, cm.Config{})
		on.warmUp(t, a, b, 1000)
		ctx := patient(t)
		for _, size := range []int{10, 1000} {
			sent, released := filled(t, a, size), filled(t, a, size)
			noError(t, a.SendBuffer(ctx, sent, size))
			expect(t, b, pattern(size))
			noError(t, released.Release())
			fresh := filled(t, a, size)
			for _, stale := range []rcqp.Buffer{sent, released, {}} {
				wantError(t, a.SendBuffer(ctx, stale, 0), rcqp.ErrReleased)
				wantError(t, stale.Release(), rcqp.ErrReleased)
				if stale.Bytes() != nil {
					t.Error("a stale buffer has bytes")
				}
			}
			wantBytes(t, fresh.Bytes(), pattern(size))
			noError(t, fresh.Release())
		}
		wantAlive(t, a, b)
	})
}

func TestFailedSendLeavesTheBuffer(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		testenv.CheckLeaks(t)
		const size = 1000
		cfg := cm.Config{MaxMessageSize: size, WindowSize: 1 << 10}
		a, b := on.pair(t, cfg)
		if _, err := a.NewBuffer(-1); err == nil {
			t.Error("a buffer has a negative size")
		}
		ctx, buf, outlasting := patient(t), filled(t, a, size), filled(t, a, size)
		for what, err := range map[string]error{
			"on another QP":   b.SendBuffer(ctx, buf, 1),
			"beyond its size": a.SendBuffer(ctx, buf, size+1),
			"below zero":      a.SendBuffer(ctx, buf, -1),
		} {
			if err == nil {
				t.Errorf("a buffer was sent %s", what)
			}
		}
		send(t, a, pattern(size))
		send(t, a, pattern(size))
		wantError(t, a.SendBuffer(brief(t), buf, size), context.DeadlineExceeded)
		expect(t, b, pattern(size))
		expect(t, b, pattern(size))
		noError(t, a.SendBuffer(ctx, buf, size))
		expect(t, b, pattern(size))
		wantAlive(t, a, b)

		noError(t, a.Close())
		wantError(t, a.SendBuffer(ctx, outlasting, size), net.ErrClosed)
		wantBytes(t, outlasting.Bytes(), pattern(size))
		noError(t, outlasting.Release())
	})
}
