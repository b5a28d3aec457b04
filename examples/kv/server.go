package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log"
	"sync"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/rcqp"
)

// A cache keeps each value in a slot. When all are taken, a new key evicts the oldest.
type cache struct {
	// mu is held for each request. Clients read slots without it.
	mu      sync.Mutex
	slots   []byte
	keys    []string // by slot
	index   map[string]location
	next    int // the slot for the next new key
	version uint64
}

func newCache(slots int) *cache {
	return &cache{slots: make([]byte, slots*slotSize), keys: make([]string, slots), index: map[string]location{}}
}

// put overwrites in place, which is how a client learns that its location is stale.
func (c *cache) put(key string, value []byte) {
	at, ok := c.index[key]
	if !ok {
		delete(c.index, c.keys[c.next])
		at.Slot, c.keys[c.next] = uint32(c.next), key
		c.next = (c.next + 1) % len(c.keys)
	}
	c.version++
	at.Version, at.Length = c.version, uint32(len(value))
	fillSlot(c.slots[at.offset():], at.Version, value)
	c.index[key] = at
}

func (c *cache) answer(request []byte) []byte {
	if len(request) < 2 || request[1] == 0 || len(request) < 2+int(request[1]) {
		return errorReply("the request has no key")
	}
	end := 2 + int(request[1])
	op, key, value := request[0], string(request[2:end]), request[end:]
	c.mu.Lock()
	defer c.mu.Unlock()
	if op == opPut && len(value) <= maxValue {
		c.put(key, value)
	} else if op != opLocate || len(value) > 0 {
		return errorReply("the request is malformed")
	}
	at, ok := c.index[key]
	if !ok {
		return []byte{replyMissing}
	}
	reply, _ := binary.Append([]byte{replyOK}, le, at) // a struct of integers cannot fail
	return reply
}

func errorReply(text string) []byte { return append([]byte{replyError}, text...) }

// serve returns once ctx has ended, and l and its connections are closed.
func (c *cache) serve(ctx context.Context, l *cm.Listener) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	defer l.Close()
	for {
		q, err := l.Accept(ctx)
		if errors.Is(err, context.Canceled) {
			return nil
		} else if err != nil {
			return err
		}
		clients.Go(func() {
			defer q.Close() // which closes its window too
			if err := c.serveClient(ctx, q); err != io.EOF && ctx.Err() == nil {
				log.Print(err)
			}
		})
	}
}

func (c *cache) serveClient(ctx context.Context, q *rcqp.QP) error {
	window, err := q.Expose(ctx, c.slots)
	if err != nil {
		return errors.Join(err, q.Send(ctx, errorReply(err.Error())))
	}
	remote, _ := window.Remote().MarshalBinary() // it never fails
	for reply := append([]byte{replyOK}, remote...); ; {
		if err := q.Send(ctx, reply); err != nil {
			return err
		}
		request, err := q.Recv(ctx)
		if err != nil {
			return err
		}
		reply = c.answer(request.Bytes())
		_ = request.Release() // only a second Release fails
	}
}
