//go:build linux

package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/wire"
)

func init() {
	// It claims somebody else's connection at the desk, and must be refused.
	roles["intruder"] = func(args []string) error {
		r := desk.Request{Verb: desk.Introduce, Dialer: netip.MustParseAddrPort(args[0]), Listener: netip.MustParseAddrPort(args[1]), Secret: wire.NewSecret()}
		r.Proof = r.Secret.Proof(wire.Dialer, 0, netip.AddrPort{}, netip.AddrPort{})
		if err := askDesk(r.Listener.Port(), r); !errors.Is(err, setup.OtherUser) {
			return errors.Join(errors.New("the claim was not refused for its user"), err)
		}
		return nil
	}
	// It holds a desk for somebody else's port until its standard input ends, and must get no secret.
	roles["squatter"] = func(args []string) error {
		var leaked atomic.Bool
		_, err := desk.Open(wire.Listener, netip.MustParseAddrPort(args[0]).Port(), func(call *desk.Call, r desk.Request) {
			if r.Verb != desk.Find || r.Secret != (wire.Secret{}) {
				leaked.Store(true)
			}
			call.Reply(desk.Answer{})
		})
		if err = errors.Join(err, errorOf(fmt.Println("ready")), errorOf(io.Copy(io.Discard, os.Stdin))); leaked.Load() {
			return errors.New("the dialer offered memory to another user")
		}
		return err
	}
	roles["guest dialer"] = func(args []string) error {
		c, err := conn.Dial(args[0], args[1])
		if err != nil {
			return err
		}
		return reportAndEcho(c)
	}
	// It adopts its first extra file, and accepts only once its standard input has ended.
	roles["guest heir"] = func([]string) error {
		tcp, err := net.FileListener(os.NewFile(3, "socket"))
		if err != nil {
			return err
		}
		l, err := new(conn.ListenConfig).Adopt(context.Background(), "tcp", tcp)
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		_, _ = io.Copy(io.Discard, os.Stdin)
		c, err := l.Accept()
		if err != nil {
			return err
		}
		return reportAndEcho(c)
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
		return reportAndEcho(c)
	}
}

func describePeer(c net.Conn) string {
	uid, ok := c.(*conn.Conn).PeerUID()
	if !ok {
		return fmt.Sprint(c.(*conn.Conn).Transport(), "/unknown")
	}
	return fmt.Sprint(c.(*conn.Conn).Transport(), "/", uid)
}

func reportAndEcho(c net.Conn) error {
	fmt.Println(describePeer(c))
	return errors.Join(c.SetDeadline(patience()), errorOf(io.Copy(c, c)), c.Close())
}

// wantGuest checks what each end says of the other, and then uses the connection.
func wantGuest(t *testing.T, guest peerProcess, c duplex, theySay, weSay string) {
	t.Helper()
	if theirs, ours := says[string](t, guest), describePeer(c); theirs != theySay || ours != weSay {
		t.Errorf("the guest sees %s and is seen as %s, want %s and %s", theirs, ours, theySay, weSay)
	}
	data := noise(0, 1<<20)
	sent := spawn(func() error { return putLast(c, data) })
	noError(t, errors.Join(getLast(c, data), sent.wait(t), c.Close(), guest.Wait()))
}

// asUser returns a function that gives the command for a role of that user's.
func asUser(t *testing.T) func(uid uint32, role string, args ...string) *exec.Cmd {
	if os.Geteuid() != 0 || !onHost() {
		t.Skip("needs root to become another user, and is about shm")
	}
	alone(t)
	return func(uid uint32, role string, args ...string) *exec.Cmd {
		cmd := roleCommand(t, role, args...)
		// The test binary's own folder is closed to other users.
		cmd.Path, cmd.Dir = "/proc/self/exe", "/"
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
		return cmd
	}
}

const guestUID, nobody = 4242, 65534

func TestOtherUsersGetSHM(t *testing.T) {
	as := asUser(t)
	for _, network := range []string{"shm", "tcp", "sluice"} {
		for _, uid := range []uint32{guestUID, nobody} {
			s := loopback(network, conn.SHM)
			l := s.listen(t)
			wantGuest(t, start(t, as(uid, "guest dialer", network, l.Addr().String())), s.accept(t, l), "shm/0", fmt.Sprint("shm/", uid))
			listener := start(t, as(uid, "guest listener", network))
			wantGuest(t, listener, s.dial(t, says[string](t, listener)), "shm/0", fmt.Sprint("shm/", uid))
		}
	}
}

// All users without a mapping look alike there, and one of them could be taken for another.
func TestUnmappedUserIsUnknown(t *testing.T) {
	as := asUser(t)
	for network, want := range map[string][2]string{"tcp": {"tcp/unknown", "tcp/unknown"}, "sluice": {"shm/unknown", fmt.Sprint("shm/", guestUID)}} {
		s := loopback(network, conn.SHM).joining(lazily)
		l := s.listen(t)
		cmd := as(0, "guest dialer", network, l.Addr().String())
		only := []syscall.SysProcIDMap{{ContainerID: 0, HostID: guestUID, Size: 1}}
		cmd.SysProcAttr.Cloneflags, cmd.SysProcAttr.UidMappings, cmd.SysProcAttr.GidMappings = syscall.CLONE_NEWUSER, only, only
		if exec.Command("unshare", "-U", "true").Run() != nil {
			t.Skip("needs user namespaces")
		}
		wantGuest(t, start(t, cmd), s.accept(t, l), want[0], want[1])
	}
}

func TestAnotherUserCannotClaimAConnection(t *testing.T) {
	as := asUser(t)
	s := loopback("tcp", conn.SHM).joining(lazily)
	l := s.listen(t)
	for _, dialer := range []stack{plainTCP(), s} {
		client, server := dialer.dial(t, l.Addr().String()), s.accept(t, l)
		noError(t, as(guestUID, "intruder", client.LocalAddr().String(), l.Addr().String()).Run())
		if dialer.oracle {
			wantPlain(t, client, server)
		} else {
			s.wantWholeLife(t, client, server)
		}
	}
}

func TestAnotherUserCannotTakeOverADesk(t *testing.T) {
	as := asUser(t)
	tcp := plainTCP().listen(t)
	squatter := start(t, as(guestUID, "squatter", tcp.Addr().String()))
	says[string](t, squatter)
	client := loopback("tcp", conn.TCP).dial(t, tcp.Addr().String())
	wantFallback(t, client, conn.SHM, conn.OtherUser, "")
	wantPlain(t, client, plainTCP().accept(t, tcp))

	// The true listener takes the next slot, and its dialers find it there.
	conn.ForgetFailures()
	s := loopback("tcp", conn.SHM)
	l := adoptListener(t, s, tcp)
	wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
	noError(t, errors.Join(squatter.stdin.Close(), squatter.Wait()))
}

// Until it is accepted, a connection belongs to the user who made the listening socket.
func TestAnotherUserAdoptsASocket(t *testing.T) {
	as := asUser(t)
	tcp := plainTCP().listen(t)
	file, err := tcp.(*net.TCPListener).File()
	noError(t, err)
	defer file.Close()
	cmd := as(guestUID, "guest heir")
	cmd.ExtraFiles = []*os.File{file}
	heir := start(t, cmd)
	c := loopback("tcp", conn.SHM).dial(t, says[string](t, heir))
	noError(t, heir.stdin.Close())
	wantGuest(t, heir, c, "shm/0", fmt.Sprint("shm/", guestUID))
}
