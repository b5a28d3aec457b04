package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/rcqp"
)

var errMissing = errors.New("the key is not in the cache")

// maxKnown bounds the locations that a client remembers.
const maxKnown = 4096

// A client is for one goroutine at a time.
type client struct {
	q     *rcqp.QP
	slots rcqp.Remote
	known map[string]location

	lookups, reads, retries int
}

func dial(ctx context.Context, network, address string, cfg *cm.Config) (*client, error) {
	q, err := cm.Dial(ctx, network, address, cfg)
	if err != nil {
		return nil, err
	}
	c := &client{q: q, known: map[string]location{}}
	remote, err := c.reply(ctx)
	if err == nil {
		err = c.slots.UnmarshalBinary(remote)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *client) close() { _ = c.q.Close() } // every request has had its reply, or has failed

func (c *client) put(ctx context.Context, key string, value []byte) error {
	_, err := c.call(ctx, opPut, key, value)
	return err
}

// get costs the server's program nothing while the value stays as this client last saw it.
// It tries again for as long as the value keeps changing, until ctx ends.
func (c *client) get(ctx context.Context, key string) (value []byte, err error) {
	for {
		at, ok := c.known[key]
		if !ok {
			c.lookups++
			at, err = c.call(ctx, opLocate, key, nil)
			if err != nil {
				return nil, err
			}
			if len(c.known) >= maxKnown {
				clear(c.known)
			}
			c.known[key] = at
		}
		c.reads++
		slot := make([]byte, headerSize+at.Length)
		if err := c.q.Read(ctx, slot, c.slots, at.offset()); err != nil {
			return nil, err
		}
		if intact(slot, at.Version) {
			return slot[headerSize:], nil
		}
		c.retries++
		delete(c.known, key)
	}
}

// call makes a request, and returns the location in its reply.
func (c *client) call(ctx context.Context, op byte, key string, value []byte) (at location, err error) {
	if key == "" || len(key) > maxKey || len(value) > maxValue {
		return at, fmt.Errorf("a key has 1 to %d bytes, and a value up to %d", maxKey, maxValue)
	}
	if err := c.q.Send(ctx, slices.Concat([]byte{op, byte(len(key))}, []byte(key), value)); err != nil {
		return at, err
	}
	body, err := c.reply(ctx)
	if err != nil {
		return at, err
	}
	if _, err := binary.Decode(body, le, &at); err != nil || at.Length > maxValue {
		return at, errors.New("the server's reply is not a location")
	}
	return at, nil
}

// reply returns what follows replyOK in the next message.
func (c *client) reply(ctx context.Context) ([]byte, error) {
	m, err := c.q.Recv(ctx)
	if err != nil {
		c.close() // a late reply would be taken for that of the next request
		return nil, err
	}
	b := slices.Clone(m.Bytes())
	_ = m.Release() // only a second Release fails
	switch {
	case len(b) == 0:
		return nil, errors.New("the server's reply is empty")
	case b[0] == replyOK:
		return b[1:], nil
	case b[0] == replyMissing:
		return nil, errMissing
	}
	return nil, fmt.Errorf("the server says %q", b[1:])
}
