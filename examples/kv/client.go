package main

import (
	"context"
	"errors"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/rcqp"
)

// A client is for one goroutine at a time. Close it after an error.
type client struct {
	*rcqp.QP
	blocks rcqp.Remote
}

func dial(ctx context.Context, network, address string, cfg *cm.Config) (*client, error) {
	q, err := cm.Dial(ctx, network, address, cfg)
	if err != nil {
		return nil, err
	}
	c := &client{QP: q}
	m, err := q.Recv(ctx)
	if err == nil {
		err = errors.Join(c.blocks.UnmarshalBinary(m.Bytes()), m.Release())
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return c, nil
}

// get fills the block of each key that the cache has, and reports which those are.
func (c *client) get(ctx context.Context, keys []key, blocks [][]byte) (found []bool, err error) {
	found, batch, err := c.lease(ctx, opGet, keys, blocks)
	if err == nil {
		err = c.ReadBatch(ctx, batch)
	}
	if err != nil {
		return nil, err
	}
	return found, c.Send(ctx, []byte{opDone})
}

// put stores the blocks that the cache lacks, as far as it has room.
func (c *client) put(ctx context.Context, keys []key, blocks [][]byte) error {
	_, batch, err := c.lease(ctx, opPut, keys, blocks)
	if err == nil {
		err = c.WriteBatch(ctx, batch)
	}
	if err != nil {
		return err
	}
	return c.Send(ctx, []byte{opCommit}) // which arrives after the bytes
}

// lease reports which keys have got a slot, and pairs their blocks with those.
func (c *client) lease(ctx context.Context, op byte, keys []key, blocks [][]byte) (leased []bool, batch []rcqp.Transfer, err error) {
	request := []byte{op}
	for _, k := range keys {
		request = append(request, k[:]...)
	}
	if err := c.Send(ctx, request); err != nil {
		return nil, nil, err
	}
	m, err := c.Recv(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer m.Release() //nolint:errcheck // only a second Release fails
	if len(m.Bytes()) != 4*len(keys) {
		return nil, nil, errors.New("the server's reply is malformed")
	}
	for i := range keys {
		at := le.Uint32(m.Bytes()[4*i:])
		leased = append(leased, at != noSlot)
		if at != noSlot {
			batch = append(batch, rcqp.Transfer{Local: blocks[i][:blockSize], Remote: c.blocks, Offset: int64(at) * blockSize})
		}
	}
	return leased, batch, nil
}
