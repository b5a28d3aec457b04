package compat

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

func init() {
	roles["stream, then calls"] = role{dial: dialForStream, currentOnly: true}
	roles["guarded handler"] = role{listen: serveGuarded, currentOnly: true}
	roles["refusing server"] = role{listen: serveNobody, currentOnly: true}
}

// dialForStream sends credentials, which the release ignores, and makes calls after its stream has failed.
func dialForStream(p peer) error {
	c, err := p.dial(conn.Config{})
	if err != nil {
		return err
	}
	client := rpc.NewClient(c, &rpc.ClientConfig{Config: p.rpcConfig(rpc.Config{}), Credentials: rpc.Metadata{"token": "t"}})
	defer client.Close()
	_, err = client.OpenStream(context.Background(), method)
	if rpc.CodeOf(err) != rpc.Unimplemented || !errors.Is(err, rpc.ErrNotSent) {
		return fmt.Errorf("got %v from OpenStream, want Unimplemented", err) //nolint:errorlint // it may be nil
	}
	for _, size := range bodySizes {
		reply, err := plainCall(client, pattern(size))
		if err := errors.Join(err, checkSum(reply, invert(pattern(size)))); err != nil {
			return err
		}
	}
	return nil
}

type admitted struct{}

func serveGuarded(p peer) error {
	stats, err := serveWith(p, func(ctx context.Context, _ *rpc.Peer) (context.Context, error) {
		return context.WithValue(ctx, admitted{}, true), nil
	})
	return errors.Join(err, checkRead(stats))
}

func serveNobody(p peer) error {
	stats, err := serveWith(p, func(context.Context, *rpc.Peer) (context.Context, error) { return nil, errors.New("no token") })
	if stats.Calls != 0 {
		return fmt.Errorf("a refused client made %d calls", stats.Calls)
	}
	return err
}

func serveWith(p peer, authenticate func(context.Context, *rpc.Peer) (context.Context, error)) (rpc.Stats, error) {
	l, err := p.listen(conn.Config{})
	if err != nil {
		return rpc.Stats{}, err
	}
	s := rpc.NewServer(&rpc.ServerConfig{Config: p.rpcConfig(rpc.Config{}), MaxConnections: 1, Authenticate: authenticate})
	s.HandleFunc(method, func(ctx context.Context, req []byte) ([]byte, error) {
		if ctx.Value(admitted{}) == nil {
			return nil, errors.New("the call lacks what Authenticate returned")
		}
		return plainHandler(ctx, req)
	})
	go func() {
		err := s.Serve(l)
		if !errors.Is(err, rpc.ErrServerClosed) {
			log.Fatal("Serve: ", err)
		}
	}()
	p.awaitDialerExit()
	err = s.Shutdown(context.Background())
	return s.Stats(), err
}
