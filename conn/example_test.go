package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// The network "tcp" means the best transport that both ends have, so this runs
// anywhere. Name "rdma" or "shm" to demand one.
func Example() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go func() {
		c, err := l.Accept()
		if err != nil {
			log.Fatal(err)
		}
		defer c.Close()
		if _, err := io.Copy(c, c); err != nil {
			log.Print(err)
		}
	}()

	c, err := conn.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	if _, err := io.WriteString(c, "hello"); err != nil {
		log.Fatal(err)
	}
	// The server reads EOF, and can still answer.
	if err := c.(*conn.Conn).CloseWrite(); err != nil {
		log.Fatal(err)
	}
	reply, err := io.ReadAll(c)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(reply))
	// Output: hello
}

// An HTTP server needs only the listener, and its client only the dial function.
func Example_http() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "you asked for", r.URL.Path)
	})}
	defer server.Close()
	go func() {
		if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
			log.Fatal(err)
		}
	}()

	client := &http.Client{Transport: &http.Transport{DialContext: conn.DialContext}}
	defer client.CloseIdleConnections()
	response, err := client.Get("http://" + l.Addr().String() + "/greeting")
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	if _, err := io.Copy(os.Stdout, response.Body); err != nil {
		log.Fatal(err)
	}
	// Output: you asked for /greeting
}

// A dialer on "tcp" also reaches servers that know nothing of Sluice.
func ExampleDialer() {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	d := conn.Dialer{Timeout: time.Minute, Config: conn.Config{LivenessTimeout: 10 * time.Second}}
	c, err := d.DialContext(context.Background(), "tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println(c.(*conn.Conn).Transport())
	// Output: tcp
}

// Transports limits what the network "tcp" may choose.
func ExampleListenConfig() {
	lc := conn.ListenConfig{Backlog: 128, Config: conn.Config{Transports: []conn.Transport{conn.TCP}}}
	l, err := lc.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	c, err := conn.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println(c.(*conn.Conn).Transport())
	// Output: tcp
}

// A header and a body go out as one write, without being joined first.
func ExampleConn_WriteBuffers() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	client, err := conn.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	header, body := []byte("length 5: "), []byte("hello")
	if _, err := client.(*conn.Conn).WriteBuffers([][]byte{header, body}); err != nil {
		log.Fatal(err)
	}
	// After Close, the process could exit and lose nothing.
	if err := client.Close(); err != nil {
		log.Fatal(err)
	}

	server, err := l.Accept()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	if _, err := io.Copy(os.Stdout, server); err != nil {
		log.Fatal(err)
	}
	// Output: length 5: hello
}

// Where both ends use this package, the network "sluice" finds shared memory or RDMA with no
// setting. The address may be that of a NAT, a Kubernetes Service or a TCP proxy.
func Example_sluice() {
	l, err := conn.Listen("sluice", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go greetOne(l)

	c, err := conn.Dial("sluice", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	if _, err := io.Copy(os.Stdout, c); err != nil {
		log.Fatal(err)
	}
	// Output: hello
}

// A new process takes over the port of the one that it replaces, and no dial is refused.
func ExampleListenConfig_Adopt() {
	old, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	// The old process passes this on, as in exec.Cmd.ExtraFiles. Socket activation gives the same.
	file, err := old.(*conn.Listener).File()
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()

	inherited, err := net.FileListener(file)
	if err != nil {
		log.Fatal(err)
	}
	l, err := new(conn.ListenConfig).Adopt(context.Background(), "tcp", inherited)
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go greetOne(l)

	// The new listener serves TCP already, and gets the fast transports once the old one has closed.
	if err := old.Close(); err != nil {
		log.Fatal(err)
	}
	c, err := conn.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	if _, err := io.Copy(os.Stdout, c); err != nil {
		log.Fatal(err)
	}
	// Output: hello
}

func greetOne(l net.Listener) {
	c, err := l.Accept()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Fprintln(c, "hello")
}
