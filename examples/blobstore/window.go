package main

import (
	"context"
	"io"

	"github.com/sluice-rdma/sluice/mempool"
)

// windowDepth chunks keep the disk and the network busy at once, and fit in 8 MiB
// of locked memory.
const windowDepth = 4

// A window keeps several calls in flight, each with a pool buffer of its own, and
// finishes them in the order that they started.
type window struct {
	ctx    context.Context
	cancel context.CancelFunc
	slots  []*slot
	turn   int
}

type slot struct {
	buf    mempool.Buffer
	done   chan error // nil unless a call has the buffer
	output []byte     // the part of buf that the call fills
}

func newWindow(ctx context.Context) (*window, error) {
	w := &window{}
	w.ctx, w.cancel = context.WithCancel(ctx)
	for range windowDepth {
		buf, err := mempool.Get(chunkSize)
		if err != nil {
			w.close()
			return nil, err
		}
		w.slots = append(w.slots, &slot{buf: buf})
	}
	return w, nil
}

// next waits for the oldest call, writes its output to dst, and returns its slot.
func (w *window) next(dst io.Writer) (*slot, error) {
	s := w.slots[w.turn]
	w.turn = (w.turn + 1) % len(w.slots)
	if s.done == nil {
		return s, nil
	}
	err := <-s.done
	s.done = nil
	if err == nil {
		_, err = dst.Write(s.output)
	}
	return s, err
}

func (w *window) start(s *slot, output []byte, call func(context.Context) error) {
	done := make(chan error, 1)
	s.done, s.output = done, output
	go func() { done <- call(w.ctx) }()
}

func (w *window) drain(dst io.Writer) error {
	for range w.slots {
		if _, err := w.next(dst); err != nil {
			return err
		}
	}
	return nil
}

// close waits for the calls that it cancels: until CallBuffers returns, a device
// may still touch the buffer.
func (w *window) close() {
	w.cancel()
	for _, s := range w.slots {
		if s.done != nil {
			<-s.done
		}
		release(s.buf)
	}
}
