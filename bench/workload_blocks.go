package main

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/mempool"
)

// One operation moves a batch of blocks, which are scattered at both ends. The client waits for each.
const (
	kindReadBlocks  kind = "read blocks"
	kindWriteBlocks kind = "write blocks"

	blocksPerBatch = 256
	// Each end's memory has this many places for a block.
	blockPlaces = 2 * blocksPerBatch
	blocksDelay = 5 * time.Millisecond
)

func init() {
	for _, delay := range []time.Duration{0, blocksDelay} {
		for _, k := range []kind{kindReadBlocks, kindWriteBlocks} {
			for _, block := range []int{4 << 10, 16 << 10, 64 << 10} {
				verb, _, _ := strings.Cut(string(k), " ")
				w := &workload{
					name:  fmt.Sprintf("blocks-%s-%dk", verb, block>>10),
					title: fmt.Sprintf("%ss of %d scattered blocks of %s", verb, blocksPerBatch, bytesName(block)),
					kind:  k, size: blocksPerBatch * block, figure: throughput, optional: true, delay: delay,
				}
				if delay > 0 {
					w.name, w.title = w.name+"-delay", fmt.Sprintf("%s, with %v more for each round trip", w.title, delay)
				}
				workloads = append(workloads, w)
			}
		}
	}
}

func movesBlocks(w *workload) bool { return w.kind == kindReadBlocks || w.kind == kindWriteBlocks }

func (w *workload) blockSize() int { return w.size / blocksPerBatch }

// A blockStore is one end's memory, which a device can use in place.
type blockStore struct {
	mempool.Buffer
	block int
}

func newBlockStore(w *workload) (blockStore, error) {
	buf, err := mempool.Get(blockPlaces * w.blockSize())
	rand.Read(buf.Bytes()) // memory that was never written is one shared page, and too cheap to read
	return blockStore{buf, w.blockSize()}, err
}

// appendBlocks appends the blocks that a list names, each in two bytes.
func (s blockStore) appendBlocks(blocks [][]byte, list []byte) [][]byte {
	for mem := s.Bytes(); len(list) >= 2; list = list[2:] {
		blocks = append(blocks, mem[placeIn(list)*s.block:][:s.block])
	}
	return blocks
}

func placeIn(list []byte) int { return int(binary.LittleEndian.Uint16(list)) % blockPlaces }

func scatteredList(seed uint64) (list []byte) {
	for _, place := range mathrand.New(mathrand.NewPCG(seed, 0)).Perm(blockPlaces)[:blocksPerBatch] {
		list = binary.LittleEndian.AppendUint16(list, uint16(place))
	}
	return list
}

// A blockMover reads or writes the server's blocks that list names.
type blockMover func(writes bool, list []byte, blocks [][]byte) error

type blockClient struct {
	writes bool
	move   blockMover
	peer   io.Closer
	list   []byte

	// mu is held while blocks move, so that Close cannot take their memory away.
	mu     sync.Mutex
	store  blockStore
	blocks [][]byte
}

func newBlockClient(w *workload, peer io.Closer, move blockMover) (client, error) {
	store, err := newBlockStore(w)
	if err != nil {
		return nil, errors.Join(err, peer.Close())
	}
	return &blockClient{
		writes: w.kind == kindWriteBlocks, move: move, peer: peer, list: scatteredList(1),
		store: store, blocks: store.appendBlocks(nil, scatteredList(2)),
	}, nil
}

// verify writes a batch, and reads it back in another order.
func (c *blockClient) verify() error {
	if err := c.batches(1, nil, true, c.list); err != nil {
		return err
	}
	c.mu.Lock()
	var want, list []byte
	for i, b := range slices.Backward(c.blocks) {
		want, list = append(want, b...), append(list, c.list[2*i:][:2]...)
		clear(b)
	}
	c.mu.Unlock()
	if err := c.batches(1, nil, false, list); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !bytes.Equal(slices.Concat(c.blocks...), want) {
		return errors.New("the blocks that were read differ from those written")
	}
	return nil
}

func (c *blockClient) run(n int, times []time.Duration) error {
	return c.batches(n, times, c.writes, c.list)
}

func (c *blockClient) batches(n int, times []time.Duration, writes bool, list []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.blocks == nil {
		return net.ErrClosed
	}
	watch := startStopwatch(times)
	for i := range n {
		if err := c.move(writes, list, c.blocks); err != nil {
			return err
		}
		watch.lap(i)
	}
	return nil
}

func (c *blockClient) Close() error {
	err := c.peer.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.blocks == nil {
		return nil
	}
	c.blocks = nil
	return errors.Join(err, c.store.Release())
}

// speedsBesideOthers gives each of Sluice's rows as a multiple of the others' speed in the same round.
func speedsBesideOthers(rows []row) (notes string) {
	for _, r := range rows {
		for _, other := range rows {
			if r.contender.usesSluice() && !other.contender.usesSluice() && len(other.samples) == len(r.samples) {
				speed := compare(r.values(meanOf), other.values(meanOf)).figures()
				notes += fmt.Sprintf("%s has %s of %s's speed.\n", r.contender.name, speed, other.contender.name)
			}
		}
	}
	return notes
}
