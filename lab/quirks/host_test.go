//go:build linux

package quirks

import (
	"errors"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestMissingPartIsNamedAndMayComeLater(t *testing.T) {
	const libraries = "/usr/lib/x86_64-linux-gnu"
	for name, c := range map[string]struct{ path, want string }{
		"device files": {"/dev/infiniband", "/dev/infiniband/uverbs"},
		"provider":     {libraries + "/libibverbs", "no provider library"},
		"librdmacm":    {libraries + "/librdmacm.so.1", "librdmacm.so.1"},
	} {
		t.Run(name, func(t *testing.T) {
			if os.Getenv("RDMA_CORE") != "" {
				t.Skip("hides Debian's files")
			}
			t.Parallel()
			if !inside(t, []string{"unshare", "--mount"}) {
				return
			}
			cover := t.TempDir()
			if name == "librdmacm" {
				cover = os.DevNull
			}
			must(t, syscall.Mount(cover, c.path, "", syscall.MS_BIND, ""))
			_, err := listen("rdma", near, conn.Config{})
			wantWords(t, err, c.want)
			must(t, syscall.Unmount(c.path, syscall.MNT_DETACH)) // the library may be having a look just now
			connect(t, "rdma", "", near+serve(t, "rdma", near, conn.Config{}), conn.Config{})
		})
	}
}

func TestDeviceInAnotherNamespace(t *testing.T) {
	t.Parallel()
	if inside(t, []string{"unshare", "--net"}) {
		_, err := listen("rdma", "", conn.Config{})
		wantWords(t, err, "veth0 is in another network namespace")
	}
}

func TestChangeOfUser(t *testing.T) {
	t.Parallel()
	if !under(t) {
		return
	}
	port := serve(t, "rdma", near, conn.Config{})
	must(t, syscall.Setuid(1234))
	_, err := dial("rdma", "", near+port, conn.Config{})
	wantWords(t, err, "changed its user")
	_, err = listen("rdma", near, conn.Config{})
	wantWords(t, err, "changed its user")
}

// The libraries fail to load, and then libibverbs fails to load its providers.
func TestShortageOfDescriptorsAtFirstUse(t *testing.T) {
	t.Parallel()
	if !under(t) {
		return
	}
	calls(t) // which starts Go's poller
	must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: 64}))
	var held []int
	for fd, err := syscall.Dup(0); err == nil; fd, err = syscall.Dup(0) {
		held = append(held, fd)
	}
	for i, fd := range held {
		if i < 3 {
			if _, err := listen("rdma", near, conn.Config{}); !errors.Is(err, syscall.EMFILE) {
				t.Errorf("with %d free, got %v", i, err)
			}
		}
		must(t, syscall.Close(fd))
	}
	connect(t, "rdma", "", near+serve(t, "rdma", near, conn.Config{}), conn.Config{})
}

// It is not parallel, since any other process would open the device too.
func TestDeviceRemovedAndAddedAgain(t *testing.T) {
	if !under(t) {
		return
	}
	const host = "198.51.100.1"
	shell(t, "ip link add spare0 type veth peer name spare1; ip addr add "+host+"/24 dev spare0; ip link set spare0 up; ip link set spare1 up")
	defer shell(t, "ip link del spare0")
	for _, busy := range []bool{true, false} {
		shell(t, "rdma link add spare type rxe netdev spare0")
		testenv.Eventually(t, func() error { // the device gets its addresses in the background
			l, err := listen("rdma", host, conn.Config{})
			if err == nil {
				err = l.Close()
			}
			return err
		})
		c := connect(t, "rdma", "", host+serve(t, "rdma", host, conn.Config{}), conn.Config{})
		if !busy {
			must(t, c.Close())
		}
		shell(t, "rdma link delete spare") // which waits for this process to let go
		if busy {
			if must(t, echo(c, 1)); c.Info().Path != conn.TCP {
				t.Errorf("without its device, the connection has %+v", c.Info())
			}
		}
	}
}

// Only Soft-iWARP waits in a call that a signal can interrupt.
func TestSignalsDuringDials(t *testing.T) {
	if testenv.Current().Name != "siw" {
		t.Skip("needs Soft-iWARP in lab/rdma-vm")
	}
	address := near + serve(t, "rdma", near, conn.Config{})
	go func() {
		for t.Context().Err() == nil {
			threads, _ := os.ReadDir("/proc/self/task")
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				_ = syscall.Tgkill(os.Getpid(), id, syscall.SIGURG)
			}
			time.Sleep(time.Millisecond)
		}
	}()
	for range 25 {
		c, err := dial("rdma", far, address, conn.Config{})
		must(t, err)
		must(t, errors.Join(echo(c, 1), c.Close()))
	}
}
