package main

import (
	"context"
	"errors"
	"io"
	"log"
	"slices"
	"sync"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/rcqp"
)

// A cache only decides where blocks go. The clients move them.
type cache struct {
	blocks []byte

	mu    sync.Mutex // guards the fields below
	slots []slot
	index map[key]uint32
	// hand goes round the slots to find one to reuse.
	hand uint32
}

type slot struct {
	key key
	// leases counts the clients that are reading or writing it.
	leases int
	// full says that the index has it, and used that it was read since the hand last passed.
	full, used bool
}

func newCache(blocks []byte) *cache {
	return &cache{blocks: blocks, slots: make([]slot, len(blocks)/blockSize), index: map[key]uint32{}}
}

// lease returns a slot for each key.
func (c *cache) lease(op byte, keys []byte) (leased []uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for k := range slices.Chunk(keys, len(key{})) {
		i, found := c.index[key(k)]
		switch {
		case found && op == opGet:
			c.slots[i].used = true
		case !found && op == opPut:
			i = c.evictFor(key(k))
		default:
			i = noSlot
		}
		leased = append(leased, i)
		if i != noSlot {
			c.slots[i].leases++
		}
	}
	return leased
}

// evictFor spares a slot that was read once, and one that is leased always.
func (c *cache) evictFor(k key) uint32 {
	for range 2 * len(c.slots) {
		i, s := c.hand, &c.slots[c.hand]
		c.hand = (c.hand + 1) % uint32(len(c.slots))
		if s.leases > 0 || s.used {
			s.used = false
			continue
		}
		if s.full {
			delete(c.index, s.key)
		}
		*s = slot{key: k}
		return i
	}
	return noSlot
}

// release ends leases. With commit, the blocks that were written can be found from now on.
func (c *cache) release(leased []uint32, commit bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, i := range leased {
		if i == noSlot {
			continue
		}
		s := &c.slots[i]
		s.leases--
		if _, found := c.index[s.key]; commit && !found { // another client may have been faster
			c.index[s.key], s.full = i, true
		}
	}
}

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
			if err := c.serveClient(ctx, q); err != io.EOF && ctx.Err() == nil {
				log.Print(err)
			}
		})
	}
}

func (c *cache) serveClient(ctx context.Context, q *rcqp.QP) error {
	var leased []uint32
	defer func() {
		// No write lands after Close, so the slots of a client that failed can be used again.
		_ = q.Close()
		c.release(leased, false)
	}()
	// All clients' windows share one registration.
	window, err := q.ExposeWritable(ctx, c.blocks)
	if err != nil {
		return err
	}
	reply, _ := window.Remote().MarshalBinary() // it never fails
	for err = q.Send(ctx, reply); err == nil; {
		var m rcqp.Message
		m, err = q.Recv(ctx)
		if err != nil {
			break
		}
		switch b := m.Bytes(); {
		case len(b) == 1 && (b[0] == opDone || b[0] == opCommit):
			c.release(leased, b[0] == opCommit)
			leased = nil
		case len(b)%len(key{}) == 1 && (b[0] == opGet || b[0] == opPut) && leased == nil:
			leased, reply = c.lease(b[0], b[1:]), reply[:0]
			for _, i := range leased {
				reply = le.AppendUint32(reply, i)
			}
			err = q.Send(ctx, reply)
		default:
			err = errors.New("a client's request is malformed")
		}
		_ = m.Release() // only a second Release fails
	}
	return err
}
