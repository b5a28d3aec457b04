// Kv is a cache of blocks, such as inference servers keep of the attention state of the prompts that
// they have seen. A worker asks by message where a batch of blocks lies, and then reads or writes them
// all in one call, between the server's memory and scattered pages of its own.
//
//	kv                            a demonstration in one process
//	kv -serve -addr ADDRESS       the cache, one for each host
//	kv -addr ADDRESS WORD...      a worker, with a block for each word of its prompt
//
// It uses shared memory within a host, RDMA between hosts that have it, and otherwise TCP.
// There is no authentication: every client can read and overwrite every block.
package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/mempool"
)

// maxBlocks is 64 GiB, or what a 32-bit program can have.
const maxBlocks = min(1<<20, math.MaxInt/blockSize)

func main() {
	log.SetFlags(0)
	log.SetPrefix("kv: ")
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	cfg := &cm.Config{MaxMessageSize: maxMessage}
	flags := flag.NewFlagSet("kv", flag.ExitOnError)
	network := flags.String("network", "sluice", "sluice for the best transport, or shm or rdma to demand one")
	addr := flags.String("addr", "127.0.0.1:0", "the server's `address`")
	serve := flags.Bool("serve", false, "be the server, until SIGINT or SIGTERM")
	size := flags.Int("blocks", 1024, "how many blocks of 64 KiB the server holds")
	flags.BoolVar(&cfg.TrustPeers, "trust-peers", false, "let a device move blocks although it cannot confine a key to one connection")
	_ = flags.Parse(args) // it exits on an error
	if *size < 1 || *size > maxBlocks || flags.NArg() > maxBatch || *serve && flags.NArg() > 0 {
		return fmt.Errorf("give -serve with 1 to %d blocks, or a prompt of up to %d words, or neither for a demonstration", maxBlocks, maxBatch)
	}

	prompts := [][]string{flags.Args()}
	if flags.NArg() == 0 {
		l, err := cm.Listen(ctx, *network, *addr, cfg)
		if err != nil {
			return err
		}
		*addr = l.Addr().String()
		fmt.Fprintln(out, "listening on", *addr)
		store := newCache(make([]byte, *size*blockSize))
		if *serve {
			return store.serve(ctx, l)
		}
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		go store.serve(ctx, l) //nolint:errcheck // a failure shows in the client
		prompts = [][]string{strings.Fields("how does a sluice work"), strings.Fields("how does a lock gate work")}
	}
	c, err := dial(ctx, *network, *addr, cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	for _, prompt := range prompts {
		hits, err := prefill(ctx, c, prompt)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "%q: %d blocks from the cache, %d computed\n", strings.Join(prompt, " "), hits, len(prompt)-hits)
	}
	return nil
}

// prefill gets the blocks of a prompt that the cache has, computes the others, and puts those.
func prefill(ctx context.Context, c *client, prompt []string) (hits int, err error) {
	// A device uses the pool's memory with no copy. A worker's free pages are in no order.
	pages, err := mempool.Get(len(prompt) * blockSize)
	if err != nil {
		return 0, err
	}
	defer pages.Release() //nolint:errcheck // only a second Release fails
	var blocks [][]byte
	for _, page := range rand.Perm(len(prompt)) {
		blocks = append(blocks, pages.Bytes()[page*blockSize:][:blockSize])
	}

	keys := keysOf(prompt)
	found, err := c.get(ctx, keys, blocks)
	if err != nil {
		return 0, err
	}
	for i, k := range keys {
		if !found[i] {
			copy(blocks[i], compute(k))
			continue
		}
		hits++
		if !bytes.Equal(blocks[i], compute(k)) {
			return 0, fmt.Errorf("the cache has a wrong block for word %d", i+1)
		}
	}
	return hits, c.put(ctx, keys, blocks)
}

// compute stands in for the model.
func compute(k key) []byte { return bytes.Repeat(k[:], blockSize/len(k)) }
