package rc

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func (e *end) expose(t *testing.T, mem []byte, writable bool) *Exposure {
	t.Helper()
	source, err := e.Memory().Source(mem, writable, true)
	if err != nil {
		t.Fatal(err)
	}
	x, err := e.Expose(t.Context(), source, writable)
	if err != nil {
		t.Fatal(err)
	}
	return x
}

// piecesOf pairs local with the exposure from offset on.
func piecesOf(local []byte, x *Exposure, offset, size int) (pieces []Piece) {
	for b := range slices.Chunk(local, size) {
		pieces = append(pieces, Piece{b, x.Addr + uint64(offset), x.Key})
		offset += len(b)
	}
	return pieces
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(rand.Uint32())}).Read(b) // it cannot fail
	return b
}

func TestTransfersOnEveryCard(t *testing.T) {
	for name, profile := range faulty.Devices {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			profile.JitterSeed = 1
			a, b, _ := connect(t, profile)
			const share = remote.MaxStandIn + 5000
			sizes := []int{share, 300_000, 40_001}
			mem := make([]byte, len(sizes)*share)
			x := b.expose(t, mem, true)
			var users sync.WaitGroup
			for i, size := range sizes {
				users.Go(func() {
					want, got := noise(share), make([]byte, share)
					err := a.Move(t.Context(), Write, piecesOf(want, x, i*share, size))
					placed := bytes.Equal(mem[i*share:][:share], want)
					err = errors.Join(err, a.Move(t.Context(), Read, piecesOf(got, x, i*share, size)))
					if err != nil || !placed || !bytes.Equal(got, want) {
						t.Errorf("in pieces of %d: placed %t, read back %t, error %v", size, placed, bytes.Equal(got, want), err)
					}
				})
			}
			users.Wait()
			if err := errors.Join(x.Revoke(), a.Err(), b.Err()); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestRefusedWriteLosesThePath(t *testing.T) {
	for name, spoil := range map[string]func(x *Exposure) error{
		"read-only": nil,
		"revoked":   (*Exposure).Revoke,
		"too far":   func(x *Exposure) error { x.Addr++; return nil },
	} {
		t.Run(name, func(t *testing.T) {
			a, b, _ := connect(t, faulty.Devices["mlx5"])
			mem := make([]byte, 101)
			x := b.expose(t, mem[:100], spoil != nil)
			if spoil != nil && spoil(x) != nil {
				t.Fatal("the key cannot be revoked")
			}
			err := a.Move(t.Context(), Write, piecesOf(noise(100), x, 0, 100))
			if !errors.Is(err, ErrLost) || a.Err() == nil || !bytes.Equal(mem, make([]byte, 101)) {
				t.Errorf("got %v, and the memory has %x", err, mem)
			}
		})
	}
}

// A WRITE that has completed on iWARP may not have been placed, so a READ must follow the last.
func TestCancelledWriteIsPlacedAndKeepsThePath(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var posted []verbs.Op
	profile := faulty.Devices["erdma"]
	profile.JitterSeed, profile.OnPost = 1, func(sends []verbs.SendWR) {
		for _, wr := range sends {
			if wr.Op == verbs.OpWrite || wr.Op == verbs.OpRead && ctx.Err() != nil {
				posted = append(posted, wr.Op)
				cancel()
			}
		}
	}
	a, b, _ := connect(t, profile)
	const count = 1000
	x := b.expose(t, make([]byte, count), true)
	if err := a.Move(ctx, Write, piecesOf(noise(count), x, 0, 1)); !errors.Is(err, context.Canceled) || a.Err() != nil {
		t.Fatalf("got %v, and the path has %v", err, a.Err())
	}
	if len(posted) >= count || posted[len(posted)-1] != verbs.OpRead {
		t.Errorf("it posted %d requests, and the last is of the kind %d", len(posted), posted[len(posted)-1])
	}
}

func TestCancelEndsATransferOnACutPath(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	a, b, _ := connect(t, faulty.Profile{OnPost: func(sends []verbs.SendWR) {
		if len(sends) > 0 && sends[0].Op == verbs.OpRead && len(sends[0].Buf) > 0 {
			cancel()
		}
	}})
	x := b.expose(t, noise(100), false)
	a.ep.Cut()
	if err := a.Move(ctx, Read, piecesOf(make([]byte, 100), x, 0, 10)); !errors.Is(err, context.Canceled) || !a.ep.Destroyed() {
		t.Errorf("got %v, with the QP destroyed: %t", err, a.ep.Destroyed())
	}
	if err := a.Move(t.Context(), Read, piecesOf(make([]byte, 100), x, 0, 10)); !errors.Is(err, ErrLost) {
		t.Errorf("a lost path gave %v", err)
	}
}
