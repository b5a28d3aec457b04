package cm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"

	"github.com/sluice-rdma/sluice/cm"
)

// Between hosts, the network is "rdma".
func Example() {
	ctx := context.Background()
	l, err := cm.Listen(ctx, "shm", "127.0.0.1:0", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	client, err := cm.Dial(ctx, "shm", l.Addr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	if err := client.Send(ctx, []byte("hello")); err != nil {
		log.Fatal(err)
	}

	server, err := l.Accept(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	m, err := server.Recv(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", m.Bytes())
	if err := m.Release(); err != nil {
		log.Fatal(err)
	}
	// Output: hello
}

// A listener turns away the dialers of another version, and tells them why.
func ExampleRejectedError() {
	ctx := context.Background()
	l, err := cm.Listen(ctx, "shm", "127.0.0.1:0", &cm.Config{
		Admit: func(_ net.Addr, data []byte) ([]byte, error) {
			if string(data) != "v2" {
				return nil, errors.New("this server speaks v2")
			}
			return nil, nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	_, err = cm.Dial(ctx, "shm", l.Addr().String(), &cm.Config{HandshakeData: []byte("v1")})
	if rejected, ok := errors.AsType[*cm.RejectedError](err); ok {
		fmt.Println(rejected.Reason)
	}
	// Output: this server speaks v2
}
