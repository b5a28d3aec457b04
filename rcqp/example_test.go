package rcqp_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/rcqp"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// connected returns the two ends of a connection within this process.
func connected(ctx context.Context) (client, server *rcqp.QP) {
	l, err := cm.Listen(ctx, "shm", "127.0.0.1:0", nil)
	check(err)
	defer l.Close()
	client, err = cm.Dial(ctx, "shm", l.Addr().String(), nil)
	check(err)
	server, err = l.Accept(ctx)
	check(err)
	return client, server
}

// A message is built where the device can send it from.
func ExampleQP_SendBuffer() {
	ctx := context.Background()
	client, server := connected(ctx)
	defer client.Close()
	defer server.Close()

	buf, err := client.NewBuffer(4096)
	check(err)
	n := copy(buf.Bytes(), "filled in place")
	if err := client.SendBuffer(ctx, buf, n); err != nil {
		log.Fatal(errors.Join(err, buf.Release()))
	}

	m, err := server.Recv(ctx)
	check(err)
	fmt.Printf("%s\n", m.Bytes())
	check(m.Release())
	// Output: filled in place
}

// The server says where its bytes are, and makes no call while the client reads them.
func ExampleQP_Expose() {
	ctx := context.Background()
	client, server := connected(ctx)
	defer client.Close()
	defer server.Close()

	window, err := server.Expose(ctx, []byte("one-sided reads"))
	check(err)
	where, err := window.Remote().MarshalBinary()
	check(err)
	check(server.Send(ctx, where))

	m, err := client.Recv(ctx)
	check(err)
	var remote rcqp.Remote
	check(remote.UnmarshalBinary(m.Bytes()))
	check(m.Release())
	word := make([]byte, 5)
	check(client.Read(ctx, word, remote, 10))
	fmt.Printf("%s\n", word)

	check(window.Close())
	fmt.Println(errors.Is(client.Read(ctx, word, remote, 10), rcqp.ErrWindowClosed))
	// Output:
	// reads
	// true
}
