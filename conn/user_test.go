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
}

func asAnotherUser(t *testing.T, role string, args ...string) *exec.Cmd {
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
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), roleVariable+"="+role), os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 4242, Gid: 4242}}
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
