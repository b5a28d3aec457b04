package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

func runServe(ctx context.Context, inv *invocation) (err error) {
	direct := inv.flags.Bool("direct", true, "use O_DIRECT if the file system allows it")
	idle := inv.flags.Duration("idle", 10*time.Minute, "drop a transfer whose client is silent for this long")
	if err := inv.parse(1, 1); err != nil {
		return err
	}
	if *idle <= 0 {
		return usageErrorf("-idle must be positive")
	}
	// Listen first: a server started twice must fail before it clears the other's uploads.
	l, err := conn.Listen(inv.network, inv.addr)
	if err != nil {
		return err
	}
	defer l.Close()
	st, err := openStore(inv.flags.Arg(0), *direct)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, st.close()) }()
	s := newServer(st, *idle, inv.token, inv.config)
	defer s.close()

	mode := "O_DIRECT"
	if st.directFlag == 0 {
		mode = "the page cache"
	}
	if _, err := fmt.Fprintf(inv.stdout, "Listening on %v for %s, through %s.\n", l.Addr(), inv.flags.Arg(0), mode); err != nil {
		return err
	}
	served := make(chan error, 1)
	go func() { served <- s.rpc.Serve(l) }()
	select {
	case err := <-served:
		return err
	case <-ctx.Done():
	}
	drain, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	return s.rpc.Shutdown(drain)
}

func (inv *invocation) dial(ctx context.Context) (*client, error) {
	config := &rpc.ClientConfig{Config: inv.config, WaitForServer: inv.wait}
	if inv.token != "" {
		config.Credentials = rpc.Metadata{tokenKey: inv.token}
	}
	c, err := rpc.Dial(ctx, inv.network, inv.addr, config)
	if rpc.CodeOf(err) == rpc.Unauthenticated {
		return nil, err
	}
	if err != nil {
		return nil, fmt.Errorf(`%w; is "blobstore serve" running at -addr %s?`, err, inv.addr)
	}
	return &client{c}, nil
}

func (inv *invocation) progressFlags() *progress {
	p := &progress{log: inv.log, total: -1}
	inv.flags.DurationVar(&p.interval, "progress", time.Second, "report progress this often; 0 means never")
	inv.flags.BoolVar(&p.verbose, "v", false, "say at the end how the bytes travelled")
	return p
}

// maxPutTries ends a put that can never finish, such as one that is slower than the server's -idle.
const maxPutTries = 10

func runPut(ctx context.Context, inv *invocation) error {
	p := inv.progressFlags()
	if err := inv.parse(2, 2); err != nil {
		return err
	}
	key, name, src := inv.flags.Arg(0), inv.flags.Arg(1), inv.stdin
	if name != "-" {
		f, err := os.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		if info, err := f.Stat(); err == nil && info.Mode().IsRegular() {
			p.total = info.Size()
		}
		src = f
	}
	c, err := inv.dial(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	rewind := rewinder(src)
	for try := 1; ; try++ {
		p.begin()
		err := c.put(ctx, key, io.TeeReader(src, p))
		if err == nil {
			p.end(c.Stats())
			return nil
		}
		if !inv.wait || !interrupted(err) || try == maxPutTries {
			return fmt.Errorf("put %q: %w", key, err)
		}
		if rewindErr := rewind(); rewindErr != nil {
			return fmt.Errorf("put %q: %w; only a put from a file can start again: %w", key, err, rewindErr)
		}
		inv.log.Printf("put %q starts again: %v", key, err)
	}
}

// rewinder returns a function that takes src back to where it is now.
func rewinder(src io.Reader) func() error {
	file, ok := src.(io.Seeker)
	if !ok {
		return func() error { return errors.ErrUnsupported }
	}
	start, err := file.Seek(0, io.SeekCurrent)
	return func() error {
		if err == nil {
			_, err = file.Seek(start, io.SeekStart)
		}
		return err
	}
}

func runGet(ctx context.Context, inv *invocation) (err error) {
	p := inv.progressFlags()
	offset := inv.flags.Int64("offset", 0, "the first byte to get")
	length := inv.flags.Int64("length", -1, "get at most this many bytes; -1 means all")
	if err := inv.parse(2, 2); err != nil {
		return err
	}
	if *offset < 0 || *length < -1 {
		return usageErrorf("-offset and -length must not be negative")
	}
	key, name, dst := inv.flags.Arg(0), inv.flags.Arg(1), inv.stdout
	c, err := inv.dial(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	object, err := c.ask(ctx, methodOpen, query{Key: key})
	if err != nil {
		return fmt.Errorf("get %q: %w", key, err)
	}
	defer c.abandon(ctx, object.Transfer)
	p.total = object.Size - *offset
	if p.total < 0 {
		return fmt.Errorf("get %q: -offset %d is past the object's %d bytes", key, *offset, object.Size)
	}
	if *length >= 0 {
		p.total = min(p.total, *length)
	}
	// Only now, so that a mistyped key does not empty the file.
	if name != "-" {
		f, createErr := os.Create(name)
		if createErr != nil {
			return createErr
		}
		defer func() { err = errors.Join(err, f.Close()) }()
		dst = f
	}
	p.begin()
	if err := c.get(ctx, object.Transfer, *offset, p.total, io.MultiWriter(dst, p)); err != nil {
		return fmt.Errorf("get %q: the output has only %d of %d bytes: %w", key, p.done, p.total, err)
	}
	p.end(c.Stats())
	return nil
}

func runList(ctx context.Context, inv *invocation) error {
	if err := inv.parse(0, 1); err != nil {
		return err
	}
	c, err := inv.dial(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	return c.list(ctx, inv.flags.Arg(0), func(e entry) error {
		_, err := fmt.Fprintf(inv.stdout, "%d\t%s\n", e.Size, e.Key)
		return err
	})
}

func runDelete(ctx context.Context, inv *invocation) error {
	if err := inv.parse(1, 1); err != nil {
		return err
	}
	c, err := inv.dial(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	if _, err := c.ask(ctx, methodDelete, query{Key: inv.flags.Arg(0)}); err != nil {
		return fmt.Errorf("delete %q: %w", inv.flags.Arg(0), err)
	}
	return nil
}

func runWatch(ctx context.Context, inv *invocation) error {
	if err := inv.parse(0, 1); err != nil {
		return err
	}
	c, err := inv.dial(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	err = c.watch(ctx, inv.flags.Arg(0), func() { inv.log.Print("watching") }, func(next *change) error {
		verb := "put"
		if next.Deleted {
			verb = "delete"
		}
		_, err := fmt.Fprintf(inv.stdout, "%s\t%d\t%s\n", verb, next.Size, next.Key)
		return err
	})
	if ctx.Err() != nil {
		return nil // an interrupt is how a user ends a watch
	}
	return fmt.Errorf("watch: %w", err)
}
