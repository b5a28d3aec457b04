package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/sluice-rdma/sluice/mempool"
)

// With this variable set, the test binary is blobstore itself, on a small budget.
const (
	beMain = "BLOBSTORE_TEST_MAIN"
	budget = 8 << 20
)

func TestMain(m *testing.M) {
	if os.Getenv(beMain) != "" {
		if err := mempool.SetLimit(budget); err != nil {
			panic(err)
		}
		main()
	}
	m.Run()
}

func fabric() (network, host string) {
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		return "rdma", addr
	} else if runtime.GOOS == "linux" {
		return "shm", "127.0.0.1"
	}
	return "tcp", "127.0.0.1"
}

func command(t *testing.T, args ...string) *exec.Cmd {
	self, err := os.Executable()
	check(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env = append(os.Environ(), beMain+"=1", "SLUICE_TRANSPORTS=", "GORACE=atexit_sleep_ms=0")
	return cmd
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func random(size int) []byte {
	b := make([]byte, size)
	rand.Read(b)
	return b
}

// A fixture is a server in a process of its own.
type fixture struct {
	*testing.T
	dir, network, addr, banner string
	process                    *os.Process
	wait                       func() error
}

func serve(t *testing.T, dir string, flags ...string) *fixture {
	network, host := fabric()
	cmd := command(t, slices.Concat([]string{"serve", "-trust-peers", "-network", network, "-addr", net.JoinHostPort(host, "0")}, flags, []string{dir})...)
	cmd.Stderr = os.Stderr
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	f := &fixture{T: t, dir: dir, network: network, process: cmd.Process, wait: sync.OnceValue(cmd.Wait)}
	t.Cleanup(func() { _ = f.wait() }) // the test's context has killed it
	f.banner, err = bufio.NewReader(stdout).ReadString('\n')
	check(t, err)
	f.addr = strings.Fields(f.banner)[2]
	return f
}

func (f *fixture) args(args []string) []string {
	return slices.Concat(args[:1], []string{"-trust-peers", "-network", f.network, "-addr", f.addr}, args[1:])
}

// try runs a client in this process.
func (f *fixture) try(ctx context.Context, stdin io.Reader, args ...string) (stdout, stderr string, status int) {
	var out, errOut strings.Builder
	status = run(ctx, f.args(args), stdin, &out, &errOut)
	return out.String(), errOut.String(), status
}

func (f *fixture) must(stdin []byte, args ...string) string {
	f.Helper()
	stdout, stderr, status := f.try(f.Context(), bytes.NewReader(stdin), args...)
	if status != 0 {
		f.Fatalf("%q: status %d: %s", args, status, stderr)
	}
	return stdout
}

func (f *fixture) fails(status int, message string, args ...string) {
	f.Helper()
	if _, stderr, got := f.try(f.Context(), strings.NewReader("x"), args...); got != status || !strings.Contains(stderr, message) {
		f.Errorf("%q: got status %d and %q, want %d and %q", args, got, stderr, status, message)
	}
}

func (f *fixture) wantObject(key string, want []byte, flags ...string) {
	f.Helper()
	if got := f.must(nil, slices.Concat([]string{"get"}, flags, []string{key, "-"})...); got != string(want) {
		f.Errorf("get %v %s: the %d bytes differ from the %d expected", flags, key, len(got), len(want))
	}
}

func (f *fixture) wantUploads(want int) {
	f.Helper()
	if parts, err := os.ReadDir(filepath.Join(f.dir, incomingDir)); err != nil || len(parts) != want {
		f.Errorf("got the uploads %v and error %v, want %d", parts, err, want)
	}
}

func TestSizesAndRanges(t *testing.T) {
	data := random(2*chunkSize + 5000)
	for _, direct := range []string{"-direct=true", "-direct=false"} {
		t.Run(direct, func(t *testing.T) {
			f := serve(t, filepath.Join(t.TempDir(), "new"), direct)
			t.Log(f.banner)
			if direct == "-direct=false" && !strings.Contains(f.banner, "page cache") {
				t.Errorf("the server says %q", f.banner)
			}
			for _, size := range []int{chunkSize + 1, chunkSize, blockSize + 1, blockSize, 1, 0, len(data)} {
				f.must(data[:size], "put", "k", "-")
				f.wantObject("k", data[:size])
			}
			for _, r := range [][2]int{{0, 0}, {1, 1}, {4095, 2}, {chunkSize - 1, 2}, {777, chunkSize + 9}, {len(data) - 3, 99}, {len(data), 1}} {
				f.wantObject("k", data[r[0]:min(r[0]+r[1], len(data))], "-offset", strconv.Itoa(r[0]), "-length", strconv.Itoa(r[1]))
			}
			f.fails(exitFailure, "past the object", "get", "-offset", strconv.Itoa(len(data)+1), "k", "-")
			f.wantUploads(0)
		})
	}
}

func TestObjectFarLargerThanTheBudget(t *testing.T) {
	f, data := serve(t, t.TempDir()), random(5*budget+123)
	in, out := filepath.Join(t.TempDir(), "in"), filepath.Join(t.TempDir(), "out")
	check(t, os.WriteFile(in, data, 0o666))
	for _, args := range [][]string{{"put", "-v", "-progress", "1ns", "big", in}, {"get", "-v", "-progress", "1ns", "big", out}} {
		report, err := command(t, f.args(args)...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", args[0], err, report)
		}
		how := regexp.MustCompile(`(?s)20\.0 MiB of 40\.0 MiB \(49%\).*done: 40\.0 MiB.* (\d+) bytes went by READ`).FindSubmatch(report)
		if how == nil || (f.network == "rdma") == (string(how[1]) == "0") {
			t.Fatalf("%s shows no progress, or READ is not used on RDMA alone:\n%s", args[0], report)
		}
		t.Logf("%s: %s of %d bytes by READ", args[0], how[1], len(data))
	}
	if got, err := os.ReadFile(out); !bytes.Equal(got, data) {
		t.Fatalf("the object came back changed; error %v", err)
	}
}

func TestListAndDelete(t *testing.T) {
	f := serve(t, t.TempDir())
	for _, key := range []string{"a/b", "a", "a/é %2F+", "b"} {
		f.must([]byte("123"), "put", key, "-")
	}
	f.must(nil, "delete", "b")
	for prefix, want := range map[string]string{"": "3\ta\n3\ta/b\n3\ta/é %2F+\n", "a/b": "3\ta/b\n", "b": ""} {
		if got := f.must(nil, "list", prefix); got != want {
			t.Errorf("list %q: got %q, want %q", prefix, got, want)
		}
	}
	f.fails(exitNotFound, "no such key", "delete", "b")
	kept := filepath.Join(t.TempDir(), "kept")
	check(t, os.WriteFile(kept, []byte("kept"), 0o666))
	f.fails(exitNotFound, "no such key", "get", "b", kept)
	if got, _ := os.ReadFile(kept); string(got) != "kept" {
		t.Errorf("the get of a missing key left %q in its output", got)
	}

	var want strings.Builder
	for i := range pageSize + 1 {
		key := fmt.Sprintf("n%04d", i)
		check(t, os.WriteFile(filepath.Join(f.dir, objectsDir, key), nil, 0o666))
		want.WriteString("0\t" + key + "\n")
	}
	if got := f.must(nil, "list", "n"); got != want.String() {
		t.Errorf("a list of two pages has %d lines", strings.Count(got, "\n"))
	}
}

// A hook is a reader or a writer that runs in the middle of a transfer.
type hook func() error

func (h hook) Read([]byte) (int, error)    { return 0, cmp.Or(h(), io.EOF) }
func (h hook) Write(p []byte) (int, error) { return len(p), h() }

func TestUnfinishedPutChangesNothing(t *testing.T) {
	f, old := serve(t, t.TempDir()), random(5000)
	f.must(old, "put", "k", "-")
	breakPut := func(ctx context.Context, midway hook) {
		t.Helper()
		stdin := io.MultiReader(bytes.NewReader(random(2*chunkSize)), midway)
		if _, stderr, status := f.try(ctx, stdin, "put", "k", "-"); status != exitFailure {
			t.Errorf("got status %d and %q, want a failure", status, stderr)
		}
	}

	breakPut(t.Context(), func() error {
		f.wantObject("k", old)
		return os.ErrPermission
	})
	ctx, cancel := context.WithCancel(t.Context())
	breakPut(ctx, func() error { cancel(); return nil })
	f.wantUploads(0)

	breakPut(t.Context(), func() error {
		check(t, f.process.Kill())
		_ = f.wait() // it reports the kill
		return nil
	})
	f.wantUploads(1)
	f = serve(t, f.dir)
	f.wantUploads(0)
	f.wantObject("k", old)
}

func TestGetReadsOneVersion(t *testing.T) {
	f, old := serve(t, t.TempDir()), random((windowDepth+2)*chunkSize)
	f.must(old, "put", "k", "-")
	var got bytes.Buffer
	replace := hook(sync.OnceValue(func() error {
		f.must([]byte("new"), "put", "k", "-")
		return nil
	}))
	if status := run(t.Context(), f.args([]string{"get", "k", "-"}), nil, io.MultiWriter(&got, replace), t.Output()); status != 0 || !bytes.Equal(got.Bytes(), old) {
		t.Errorf("got status %d and %d bytes, want the old object", status, got.Len())
	}
	f.wantObject("k", []byte("new"))
}

func TestCommandLine(t *testing.T) {
	f := serve(t, t.TempDir())
	f.fails(exitUsage, "unknown command", "pigeon")
	f.fails(exitUsage, "number of arguments", "put", "k")
	f.fails(exitUsage, "not defined", "list", "-pigeon")
	f.fails(exitUsage, "negative", "get", "-offset", "-1", "k", "-")
	f.fails(exitFailure, "missing", "put", "k", filepath.Join(f.dir, "missing"))
	for _, key := range []string{"", "../k", "\xff"} {
		f.fails(exitFailure, "invalid key", "put", key, "-")
	}
	if help := f.must(nil, "get", "-h"); !strings.Contains(help, "-offset") {
		t.Errorf("get -h prints %q", help)
	}
	if runtime.GOOS != "windows" { // which cannot send the signal
		check(t, f.process.Signal(os.Interrupt))
		check(t, f.wait())
		f.fails(exitFailure, `is "blobstore serve" running`, "list")
	}
}
