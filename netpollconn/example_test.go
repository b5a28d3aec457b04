package netpollconn_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/cloudwego/netpoll"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/netpollconn"
)

func Example() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	loop := netpollconn.NewEventLoop(func(_ context.Context, c netpoll.Connection) error {
		defer c.Reader().Release() //nolint:errcheck // it cannot fail
		line, err := c.Reader().Until('\n')
		if err != nil {
			return err
		}
		reply, _ := c.Writer().Malloc(len(line))
		copy(reply, line)
		return c.Writer().Flush()
	}, nil)
	go loop.Serve(l)                          //nolint:errcheck // it ends with Shutdown
	defer loop.Shutdown(context.Background()) //nolint:errcheck // the context never ends

	c, err := netpollconn.NewDialer(nil).DialConnection("tcp", l.Addr().String(), 5*time.Second)
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	_, _ = c.Writer().WriteString("hello\n")
	if err := c.Writer().Flush(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(c.Reader().ReadString(5))
	// Output: hello <nil>
}
