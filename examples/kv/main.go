// Kv is a cache on the message API. A client puts by message, learns where a value is
// by message, and fetches it by one-sided READ from one window that stays open. A version
// and a checksum show whether the value changed meanwhile, and the client then asks again.
//
//	kv                       a demonstration on shared memory
//	kv -serve -addr ADDRESS
//	kv -addr ADDRESS -put KEY VALUE
//	kv -addr ADDRESS -get KEY
//
// Between hosts, add -network rdma, and on iWARP also -trust-peers, at both ends.
// There is no authentication: every client can read and replace every value.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/sluice-rdma/sluice/cm"
)

const cacheSlots = 256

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
	network := flags.String("network", "shm", "shm or rdma")
	addr := flags.String("addr", "127.0.0.1:0", "the server's `address`")
	serve := flags.Bool("serve", false, "be the server, until SIGINT or SIGTERM")
	put := flags.String("put", "", "store the last argument under this `key`")
	get := flags.String("get", "", "print the value of this `key`")
	flags.BoolVar(&cfg.TrustPeers, "trust-peers", false, "allow READ on a device that cannot confine a key to one connection")
	_ = flags.Parse(args) // it exits on an error

	putting, getting := *put != "", *get != ""
	if flags.NArg() > 1 || putting != (flags.NArg() == 1) || putting && getting || *serve && (putting || getting) {
		return errors.New("after any other flags, give one of -serve, -put KEY VALUE and -get KEY, or none for a demonstration")
	}
	if !putting && !getting {
		l, err := cm.Listen(ctx, *network, *addr, cfg)
		if err != nil {
			return err
		}
		*addr = l.Addr().String()
		fmt.Fprintln(out, "listening on", *addr)
		if *serve {
			return newCache(cacheSlots).serve(ctx, l)
		}
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		go newCache(cacheSlots).serve(ctx, l) //nolint:errcheck // a failure shows in the client
	}
	c, err := dial(ctx, *network, *addr, cfg)
	if err != nil {
		return err
	}
	defer c.close()
	if putting {
		return c.put(ctx, *put, []byte(flags.Arg(0)))
	} else if !getting {
		return demonstrate(ctx, c, out)
	}
	value, err := c.get(ctx, *get)
	if err == nil {
		_, err = fmt.Fprintf(out, "%s\n", value)
	}
	return err
}

// A put does not tell the client's gets, so they find the change as any other client's would.
func demonstrate(ctx context.Context, c *client, out io.Writer) error {
	for _, state := range []string{"open", "shut"} {
		if err := c.put(ctx, "gate", []byte(state)); err != nil {
			return err
		}
		fmt.Fprintf(out, "put gate = %s\n", state)
		for range 2 {
			c.lookups, c.reads, c.retries = 0, 0, 0
			value, err := c.get(ctx, "gate")
			if err != nil {
				return err
			}
			fmt.Fprintf(out, "  got %s: lookups %d, READs %d, changes detected %d\n", value, c.lookups, c.reads, c.retries)
		}
	}
	return nil
}
