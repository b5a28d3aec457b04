//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func init() {
	// It skips the library's own check, and must get nothing from the listener.
	roles["intruder"] = func(args []string) error {
		if _, err := conn.Dial("shm", args[0]); !errors.Is(err, syscall.EACCES) {
			return errors.Join(errors.New("the dial was not refused for its user"), err)
		}
		c, err := net.Dial("unix", "@sluice/listen/"+args[0])
		if err != nil {
			return err
		}
		_ = c.SetDeadline(patience())
		if got, err := io.ReadAll(c); len(got) > 0 || err != nil {
			return errors.Join(errors.New("the listener did not hang up in silence"), err)
		}
		return nil
	}
	// It holds the shm name of somebody else's TCP port, and must get no byte and no memory.
	roles["squatter"] = func(args []string) error {
		l, err := net.Listen("unix", "@sluice/listen/"+args[0])
		if err != nil {
			return err
		}
		fmt.Println("ready")
		c, err := l.Accept()
		if err != nil {
			return err
		}
		if n, rights, _, _, _ := c.(*net.UnixConn).ReadMsgUnix(make([]byte, 100), make([]byte, 100)); n > 0 || rights > 0 {
			return errors.New("the dialer greeted another user")
		}
		return nil
	}
	roles["guest dialer"] = func(args []string) error {
		if _, err := conn.Dial("shm", args[1]); err == nil {
			return errors.New(`the network "shm" joined two users`)
		}
		c, err := conn.Dial(args[0], args[1])
		if err != nil {
			return err
		}
		return echoTied(c)
	}
	roles["guest listener"] = func(args []string) error {
		l, err := conn.Listen(args[0], "127.0.0.1:0")
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		c, err := l.Accept()
		if err != nil {
			return err
		}
		return echoTied(c)
	}
}

func echoTied(c net.Conn) error {
	if info := c.(*conn.Conn).Info(); info.Path != conn.SHM || !info.Tied {
		return fmt.Errorf("%+v, %v", info, c.(*conn.Conn).Fallbacks())
	}
	return errors.Join(c.SetDeadline(patience()), errorOf(io.Copy(c, c)), c.Close())
}

func TestOtherUsersGetSHMWhenTied(t *testing.T) {
	if testenv.Modelled() {
		t.Skip("a model's provider joins no other user")
	}
	wantEcho := func(t *testing.T, c duplex) {
		data := noise(0, 1<<20)
		sent := spawn(func() error { return putLast(c, data) })
		noError(t, errors.Join(getLast(c, data), sent.wait(t), c.Close()))
	}
	const nobody = 65534
	for _, network := range []string{"tcp", "sluice"} {
		for _, uid := range []uint32{4242, nobody} {
			t.Run(fmt.Sprint(network, "/", uid), func(t *testing.T) {
				s := loopback(t, network, conn.SHM)
				l := s.listen(t)
				dialer := asUser(t, uid, "guest dialer", network, l.Addr().String())
				noError(t, dialer.Start())
				wantEcho(t, s.accept(t, l))

				listener := asUser(t, uid, "guest listener", network)
				out, err := listener.StdoutPipe()
				noError(t, errors.Join(err, listener.Start()))
				var address string
				noError(t, errorOf(fmt.Fscanln(out, &address)))
				if network == "tcp" {
					wantError(t, errorOf(conn.Dial("shm", address)), syscall.EACCES)
				}
				wantEcho(t, s.dial(t, address))
				noError(t, errors.Join(dialer.Wait(), listener.Wait()))
			})
		}
	}
}

func asAnotherUser(t *testing.T, role string, args ...string) *exec.Cmd {
	return asUser(t, 4242, role, args...)
}

func asUser(t *testing.T, uid uint32, role string, args ...string) *exec.Cmd {
	if os.Geteuid() != 0 || testenv.InVM() {
		t.Skip("needs root to become another user, and is about shm")
	}
	// The test binary's own folder is closed to other users.
	dir, err := os.MkdirTemp("", "sluice")
	noError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	program, err := os.ReadFile("/proc/self/exe")
	noError(t, errors.Join(err, os.Chmod(dir, 0o755), os.WriteFile(filepath.Join(dir, "test"), program, 0o755)))
	cmd := exec.CommandContext(t.Context(), filepath.Join(dir, "test"), args...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0"), os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
	return cmd
}

func TestAnotherUserCannotJoin(t *testing.T) {
	s := loopback(t, "shm", conn.SHM)
	l := s.listen(t)
	noError(t, asAnotherUser(t, "intruder", l.Addr().String()).Run())
	wantMirrored(t, s.dial(t, l.Addr().String()), s.accept(t, l), l.Addr().String())
	if stats := l.(*conn.Listener).Stats(); stats.Accepted[conn.SHM] != 1 || stats.Waiting != 0 {
		t.Errorf("%+v", stats)
	}
}

func TestAnotherUserCannotTakeOver(t *testing.T) {
	l := plainTCP(t).listen(t)
	squatter := asAnotherUser(t, "squatter", l.Addr().String())
	out, err := squatter.StdoutPipe()
	noError(t, errors.Join(err, squatter.Start()))
	noError(t, get(out, []byte("ready\n")))
	c := loopback(t, "tcp", conn.TCP).dial(t, l.Addr().String())
	if why := c.(*conn.Conn).Fallbacks(); !slices.ContainsFunc(why, func(f conn.Fallback) bool { return f.Reason == conn.OtherUser }) {
		t.Errorf("the fallbacks are %v", why)
	}
	noError(t, squatter.Wait())
}
