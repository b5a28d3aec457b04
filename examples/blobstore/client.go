package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sluice-rdma/sluice/rpc"
)

type client struct{ *rpc.Client }

// ask makes a plain call.
func (c *client) ask(ctx context.Context, m method, q query) (*answer, error) {
	// JSON would turn a key that is not UTF-8 into another key.
	if q.Key != "" {
		if _, err := fileName(q.Key); err != nil {
			return nil, err
		}
	}
	return m.Call(ctx, c.Client, &q)
}

// abandon ends a transfer even if ctx has ended. If that fails, the transfer expires.
func (c *client) abandon(ctx context.Context, transfer string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	_, _ = c.ask(ctx, methodClose, query{Transfer: transfer})
}

// put stores all of src, and returns when it is durable.
func (c *client) put(ctx context.Context, key string, src io.Reader) error {
	created, err := c.ask(ctx, methodCreate, query{Key: key})
	if err != nil {
		return err
	}
	size, err := c.writeAll(ctx, created.Transfer, src)
	if err == nil {
		_, err = c.ask(ctx, methodCommit, query{Transfer: created.Transfer, Size: size})
		if code := rpc.CodeOf(err); (code == rpc.Unavailable || code == rpc.Canceled) && !errors.Is(err, rpc.ErrNotSent) {
			err = fmt.Errorf("the key now has either the old object or the whole new one: %w", err)
		}
	}
	if err != nil {
		c.abandon(ctx, created.Transfer)
	}
	return err
}

// interrupted reports whether a transfer failed because it lost its connection or its server.
func interrupted(err error) bool {
	e, ok := errors.AsType[*rpc.Error](err)
	return ok && (e.Code == rpc.Unavailable || e.Details == detailNoTransfer)
}

func (c *client) writeAll(ctx context.Context, transfer string, src io.Reader) (size int64, err error) {
	w, err := newWindow(ctx)
	if err != nil {
		return 0, err
	}
	defer w.close()
	for ended := false; !ended; {
		s, err := w.next(io.Discard)
		if err != nil {
			return 0, err
		}
		n, err := io.ReadFull(src, s.buf.Bytes())
		ended = err == io.EOF || errors.Is(err, io.ErrUnexpectedEOF)
		if err != nil && !ended {
			return 0, err
		}
		if n == 0 {
			break
		}
		req := rpc.Message{Header: query{Transfer: transfer, Offset: size}.encode(), Body: [][]byte{s.buf.Bytes()[:n]}}
		w.start(s, nil, func(ctx context.Context) error {
			_, err := c.CallBuffers(ctx, methodWrite, req, nil)
			return err
		})
		size += int64(n)
	}
	return size, w.drain(io.Discard)
}

// get writes a range of an open object to dst, in order.
func (c *client) get(ctx context.Context, transfer string, offset, size int64, dst io.Writer) error {
	w, err := newWindow(ctx)
	if err != nil {
		return err
	}
	defer w.close()
	for end := offset + size; offset < end; {
		s, err := w.next(dst)
		if err != nil {
			return err
		}
		n := min(end-offset, chunkSize-offset%chunkSize)
		req, into := rpc.Message{Header: query{Transfer: transfer, Offset: offset, Size: n}.encode()}, s.buf.Bytes()[:n]
		w.start(s, into, func(ctx context.Context) error {
			reply, err := c.CallBuffers(ctx, methodRead, req, [][]byte{into})
			if err == nil && reply.Size != n {
				return fmt.Errorf("the server sent %d bytes of a chunk of %d", reply.Size, n)
			}
			return err
		})
		offset += n
	}
	return w.drain(dst)
}

func (c *client) list(ctx context.Context, prefix string, each func(entry) error) error {
	for q := (query{Prefix: prefix}); ; {
		page, err := c.ask(ctx, methodList, q)
		if err != nil {
			return err
		}
		for _, e := range page.Entries {
			if err := each(e); err != nil {
				return err
			}
			q.After = e.Key
		}
		if !page.More {
			return nil
		}
	}
}

// watch calls began once no later change can be missed, and returns only with an error.
func (c *client) watch(ctx context.Context, prefix string, began func(), each func(*change) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // which ends the stream
	st, err := methodWatch.OpenStream(ctx, c.Client)
	if err != nil {
		return err
	}
	if err := st.Send(&query{Prefix: prefix}); err != nil {
		return err
	}
	if _, err := st.Recv(); err != nil {
		return err
	}
	began()
	for {
		next, err := st.Recv()
		if err != nil {
			return err
		}
		if err := each(next); err != nil {
			return err
		}
	}
}
