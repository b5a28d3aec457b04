//go:build linux

package paths

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// A puppet is a process that a test can freeze, kill or put in a namespace. It answers each
// line of its input with one, and exits at an error.
type puppet struct {
	t       *testing.T
	cmd     *exec.Cmd
	orders  io.Writer
	answers *bufio.Reader
}

// noSHM is the environment of a puppet that stands for another host.
var noSHM = []string{"SLUICE_TRANSPORTS=rdma,tcp"}

// startPuppet takes the name of a network namespace, or "" for the first.
func startPuppet(t *testing.T, namespace string, env ...string) *puppet {
	cmd := exec.Command(os.Args[0])
	if namespace != "" {
		cmd = exec.Command("nsenter", "--net=/run/netns/"+namespace, os.Args[0])
	}
	cmd.Env, cmd.Stderr = append(append(os.Environ(), roleVariable+"=puppet"), env...), os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	must(t, errors.Join(inErr, outErr, cmd.Start()))
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return &puppet{t, cmd, in, bufio.NewReader(out)}
}

func (p *puppet) tell(words ...any) {
	p.t.Helper()
	_, err := fmt.Fprintln(p.orders, words...)
	must(p.t, err)
}

func (p *puppet) answer() string {
	p.t.Helper()
	defer time.AfterFunc(testenv.Patience, func() { _ = p.cmd.Process.Signal(syscall.SIGQUIT) }).Stop()
	line, err := p.answers.ReadString('\n')
	if err != nil || strings.HasPrefix(line, "error") {
		p.t.Fatalf("the puppet said %q (%v)", line, err)
	}
	return strings.TrimSpace(line)
}

func (p *puppet) do(words ...any) string {
	p.t.Helper()
	p.tell(words...)
	return p.answer()
}

func (p *puppet) freeze() {
	must(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
	must(p.t, err)
}

func (p *puppet) thaw() { must(p.t, p.cmd.Process.Signal(syscall.SIGCONT)) }

// A play is the puppet's own state.
type play struct {
	l       net.Listener
	c       *conn.Conn
	written int64
}

func obey() {
	var p play
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		words := strings.Fields(in.Text())
		answer, err := p.act(words[0], words[1:])
		if err != nil {
			fmt.Printf("error in %s: %q\n", words, err)
			os.Exit(1)
		}
		fmt.Println(answer)
	}
	os.Exit(0)
}

func (p *play) act(verb string, args []string) (answer any, err error) {
	switch verb {
	case "listen":
		p.l, err = conn.Listen(args[0], args[1])
		if err != nil {
			return nil, err
		}
		return p.l.Addr(), nil
	case "accept":
		return p.take(p.l.Accept())
	case "dial":
		return p.take(dial(args[0], args[1], conn.Config{}))
	case "switches":
		return p.c.Info().Switches, nil
	case "stats":
		return fmt.Sprintf("%+v", p.l.(*conn.Listener).Stats()), nil
	case "fallbacks":
		return p.c.Fallbacks(), nil
	case "write":
		size, _ := strconv.Atoi(args[0])
		for err == nil && size > 0 {
			err = p.write(min(size, period))
			size -= period
		}
		return p.written, err
	case "fill":
		size, _ := strconv.Atoi(args[0])
		return p.fill(size)
	case "read": // to the end
		n, err := readNoise(p.c, func(int) {})
		return n, errors.Join(err, p.c.Close())
	case "close":
		return p.written, p.c.Close()
	case "close-and-exit":
		if err := p.c.Close(); err != nil {
			return nil, err
		}
		fmt.Println(p.written)
		os.Exit(0)
	case "proxy":
		return nil, proxy(args[0], args[1])
	}
	return nil, errors.ErrUnsupported
}

func (p *play) take(c net.Conn, err error) (string, error) {
	if err != nil {
		return "", err
	}
	p.c, p.written = c.(*conn.Conn), 0
	return pathOf(p.c), nil
}

func pathOf(c *conn.Conn) string {
	info := c.Info()
	if info.Tied {
		return "tied " + info.Path.String()
	}
	return info.Path.String()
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
