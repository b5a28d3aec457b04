package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"os"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
)

const proxyHelp = `Usage: sluice proxy LISTEN TARGET

Joins each connection to LISTEN with a new one to TARGET. Half-closes and resets
pass through. Run one proxy beside the client, and one beside the server:

  sluice proxy tcp://127.0.0.1:6379 rdma://10.1.0.2:7000
  sluice proxy rdma://10.1.0.2:7000 tcp://127.0.0.1:6379

It logs which transport the first connection gets. On SIGINT or SIGTERM it closes
every connection in order, and exits.
`

// closeGrace is how long a stopping proxy waits for a peer to take the last
// bytes, and then for it to close its own side.
const closeGrace = 5 * time.Second

func proxy(ctx context.Context, args []string, con console) error {
	args, err := parse(flag.NewFlagSet("proxy", flag.ContinueOnError), args, proxyHelp+addressHelp, con)
	if err != nil {
		return err
	}
	if len(args) != 2 {
		return usagef("give two addresses: where to listen, and the target")
	}
	from, fromErr := parseEndpoint(args[0])
	to, toErr := parseEndpoint(args[1])
	if err := errors.Join(fromErr, toErr); err != nil {
		return err
	}
	if from.address == to.address && (from.only == to.only || from.only == 0 || to.only == 0) {
		return usagef("the proxy would dial itself; give the target another address")
	}
	l, err := from.listen(ctx, con.log)
	if err != nil {
		return err
	}
	var explained atomic.Bool
	return serve(ctx, l, math.MaxInt32, con.log, func(client *conn.Conn) error {
		target, err := to.dial(ctx, conn.Dialer{})
		if err != nil {
			reset(client)
			return err
		}
		// Asking has a connection join at once, which a short one does not gain by.
		if !explained.Swap(true) {
			fmt.Fprintf(con.log, "reaching %s by %s\n", to.address, explain(target, to))
		}
		return bridge(ctx, client, target)
	})
}

// bridge copies both ways and closes both connections. A failure resets both, so
// that neither peer takes a broken stream for a whole one.
func bridge(ctx context.Context, a, b *conn.Conn) (failure error) {
	var once sync.Once
	var pumps sync.WaitGroup
	for _, pair := range [][2]*conn.Conn{{a, b}, {b, a}} {
		pumps.Go(func() {
			if err := pump(ctx, pair[0], pair[1]); err != nil {
				once.Do(func() {
					failure = err
					reset(a)
					reset(b)
				})
			}
		})
	}
	pumps.Wait()
	if failure != nil {
		return failure
	}
	return errors.Join(a.Close(), b.Close())
}

func pump(ctx context.Context, dst, src *conn.Conn) error {
	defer context.AfterFunc(ctx, func() {
		_ = dst.SetWriteDeadline(time.Now().Add(closeGrace))
		_ = src.SetReadDeadline(time.Now())
	})()
	// Not io.Copy, which does not tell a stopped read from a write that lost bytes.
	buf := make([]byte, 64<<10)
	for {
		n, readErr := src.Read(buf)
		if n > 0 {
			if _, err := dst.Write(buf[:n]); err != nil {
				return err
			}
		}
		if readErr == nil {
			continue
		}
		stopping := errors.Is(readErr, os.ErrDeadlineExceeded) && ctx.Err() != nil
		if readErr != io.EOF && !stopping {
			return readErr
		}
		// If dst is gone, the other direction learns how, after dst's last bytes.
		_ = dst.CloseWrite()
		if stopping { // closing with bytes unread would be a reset
			_ = src.SetReadDeadline(time.Now().Add(closeGrace))
			_, _ = io.Copy(io.Discard, src)
		}
		return nil
	}
}
