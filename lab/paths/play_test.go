//go:build linux

package paths

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
)

// plain is the network of package net's own TCP, and first names the play that a puppet starts with.
const plain, first = "plain", "first"

// A play is a puppet's listener and connection. The verb "use" changes to another.
type play struct {
	l             net.Listener
	c             net.Conn
	written, read int64
}

// With this, a Close that waited for the peer would not return.
var patient = conn.Config{CloseTimeout: time.Hour}

func obey() {
	plays, name := map[string]*play{first: {}}, first
	err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 8 << 20, Max: 8 << 20}) // the usual one
	for in := bufio.NewScanner(os.Stdin); err == nil && in.Scan(); {
		var answer any
		if words := strings.Fields(in.Text()); words[0] == "use" {
			name = words[1]
			plays[name] = cmp.Or(plays[name], new(play))
		} else if answer, err = plays[name].act(words[0], words[1:]); err != nil {
			err = fmt.Errorf("%s: %w", words, err)
			break
		}
		fmt.Println(answer)
	}
	if err != nil {
		fmt.Printf("error in %s: %q\n", name, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (p *play) act(verb string, args []string) (answer any, err error) {
	number := func(i int) int {
		n, _ := strconv.Atoi(args[i])
		return n
	}
	switch verb {
	case "listen":
		return p.listen(args[0], args[1])
	case "accept":
		p.c, err = p.l.Accept()
		p.written, p.read = 0, 0
		return nil, err
	case "waiting":
		_ = p.l.(*conn.Listener).SetDeadline(time.Now().Add(100 * time.Millisecond))
		_, err := p.l.Accept()
		return !errors.Is(err, os.ErrDeadlineExceeded), nil
	case "dial":
		return nil, p.dial(args[0], args[1], args[2])
	case "try":
		return try(args[0], args[1:]), nil
	case "await":
		return nil, awaitPath(p.c.(*conn.Conn), args[0])
	case "device":
		return p.c.(*conn.Conn).Info().Device, nil
	case "keep-alive": // which gives up within four seconds
		return nil, p.c.(interface {
			SetKeepAliveConfig(net.KeepAliveConfig) error
		}).SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 3})
	case "write":
		for size := number(0); err == nil && size > 0; size -= period {
			err = p.write(min(size, period))
		}
		return p.written, err
	case "fill":
		return p.fill(number(0))
	case "expect":
		p.read, err = readNoise(io.LimitReader(p.c, int64(number(0))), p.read, func(int) {})
		return p.read, err
	case "read": // to the end
		p.read, err = readNoise(p.c, p.read, func(int) {})
		return p.read, errors.Join(err, p.c.Close())
	case "read-to-any-end":
		return p.readToAnyEnd()
	case "close":
		return p.written, p.c.Close()
	case "close-and-exit":
		return nil, p.exitUnless(p.c.Close())
	case "write-and-exit":
		for i := 0; err == nil && i < number(0); i++ {
			err = p.write(number(1))
		}
		return nil, p.exitUnless(err)
	case "proxy":
		return nil, proxy(args[0], args[1])
	}
	return nil, errors.ErrUnsupported
}

func (p *play) exitUnless(err error) error {
	if err == nil {
		fmt.Println(p.written)
		os.Exit(0)
	}
	return err
}

func (p *play) listen(network, address string) (_ net.Addr, err error) {
	if network == plain {
		p.l, err = net.Listen("tcp", address)
	} else {
		p.l, err = (&conn.ListenConfig{Config: patient}).Listen(context.Background(), network, address)
	}
	if err != nil {
		return nil, err
	}
	return p.l.Addr(), nil
}

// dial has the connection join now, and fails unless that gives it the path.
func (p *play) dial(network, address, path string) (err error) {
	if p.written, p.read = 0, 0; network == plain {
		p.c, err = net.Dial("tcp", address)
		return err
	}
	if p.c, err = dial(network, address, patient); err != nil {
		return err
	}
	return awaitPath(p.c.(*conn.Conn), path)
}

// try dials on all the networks at once, and describes each dial that did not time out.
func try(address string, networks []string) (others []string) {
	results := make(chan string)
	for _, network := range networks {
		go func() {
			_, err := (&conn.Dialer{Timeout: time.Second}).Dial(network, address)
			if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
				results <- ""
			} else {
				results <- fmt.Sprintf("%s (%v)", network, err)
			}
		}()
	}
	for range networks {
		if result := <-results; result != "" {
			others = append(others, result)
		}
	}
	return others
}

func (p *play) readToAnyEnd() (_ string, err error) {
	end := "EOF"
	switch p.read, err = readNoise(p.c, p.read, func(int) {}); {
	case errors.Is(err, syscall.ETIMEDOUT):
		end = "timed out"
	case errors.Is(err, syscall.ECONNRESET):
		end = "reset"
	case err != nil:
		return "", err
	}
	return fmt.Sprint(p.read, " ", end), nil
}

func (p *play) write(size int) error {
	n, err := p.c.Write(noiseAt(p.written, size))
	p.written += int64(n)
	return err
}

// fill writes pieces of size until the connection takes no more.
func (p *play) fill(size int) (int64, error) {
	for before, start := p.written, time.Now(); ; {
		err := errors.Join(p.c.SetWriteDeadline(time.Now().Add(time.Second)), p.write(size))
		late := errors.Is(err, os.ErrDeadlineExceeded)
		if late && (p.written > before || time.Since(start) > 5*time.Second) { // or else the guest may only be busy
			return p.written, nil
		}
		if err != nil && !late {
			return 0, err
		}
	}
}

// proxy starts a plain TCP proxy, which passes on the end of each direction.
func proxy(from, to string) error {
	l, err := net.Listen("tcp", from)
	if err != nil {
		return err
	}
	pass := func(dst, src net.Conn) {
		_, _ = io.Copy(dst, src)
		_ = dst.(*net.TCPConn).CloseWrite()
	}
	go func() {
		for front, err := l.Accept(); err == nil; front, err = l.Accept() {
			back, err := net.Dial("tcp", to)
			if err != nil {
				_ = front.Close()
				continue
			}
			go pass(front, back)
			go pass(back, front)
		}
	}()
	return nil
}
