package compat

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// release is the commit of the first release.
const release = "d2044ca"

// Each case is a pair of roles. It runs with the release in either role, and with
// either end dialing, as far as the roles allow.
var cases = []struct{ name, a, b string }{
	{"SmallWrites", "small writes", "small writes"},
	{"Bulk", "bulk", "bulk"},
	{"TightLimits", "tight limits", "small writes"},
	{"HalfClose", "half-close", "answer after EOF"},
	{"OrderlyClose", "write and close", "read to EOF"},
	{"CloseWithFrozenPeer", "fill and close", "frozen reader"},
	{"NetworkTCP", "on tcp", "on tcp"},
	{"NetworkTCPWithFrozenPeer", "fill and close on tcp", "frozen reader on tcp"},
	{"CloseWithUnreadBytes", "leave bytes unread", "expect reset"},
	{"Idle", "idle, watching", "idle, watching"},
	{"IdleWithPings", "idle, watching", "idle, not watching"},
	{"PlainRPC", "plain calls", "plain handler"},
	{"BufferRPC", "buffer calls", "buffer handler"},
	{"ChecksummedRPC", "checksummed zstd", "plain handler"},
	{"RPCStream", "stream, then calls", "plain handler"},
	{"GuardedRPC", "plain calls", "guarded handler"},
	{"RefusedRPC", "refused call", "refusing server"},
	{"StreamMeetsMessages", "stream, refused", "messages, refused"},
}

// lab/test-rdma builds the release's peer on the host, and names it to the guest.
var buildPeer = flag.String("build-peer", "", "build the release's peer as this `file`, and run no case")

const peerVariable = "COMPAT_RELEASE_PEER"

// An end is one build in one role.
type end struct{ build, binary, role string }

func (e end) String() string { return fmt.Sprintf("%s(%s)", e.build, e.role) }

func TestAgainstRelease(t *testing.T) {
	if *buildPeer != "" {
		buildRelease(t, *buildPeer)
		return
	}
	testenv.Current().Provider(t) // a missing device fails here
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	old := releasePeer(t)
	for _, c := range cases {
		assignments := [][2]string{{c.a, c.b}, {c.b, c.a}}
		if c.a == c.b {
			assignments = assignments[:1]
		}
		runs := 0
		for _, as := range assignments {
			released, current := end{"release", old, as[0]}, end{"current", self, as[1]}
			for _, ends := range [][2]end{{released, current}, {current, released}} {
				dialer, listener := ends[0], ends[1]
				if roles[released.role].currentOnly || roles[dialer.role].dial == nil || roles[listener.role].listen == nil {
					continue
				}
				runs++
				t.Run(fmt.Sprintf("%s/%v dials %v", c.name, dialer, listener), func(t *testing.T) {
					t.Parallel()
					connect(t, dialer, listener)
				})
			}
		}
		if runs == 0 {
			t.Errorf("%s never runs: the roles %q and %q are unknown, or cannot meet", c.name, c.a, c.b)
		}
	}
}

func (e end) command(ctx context.Context, side, address, note string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, e.binary, peerFlag, side, e.role, testenv.Current().Name, address)
	// The race detector would hold up each exit for a second.
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0", noteVariable+"="+note)
	return cmd
}

// connect runs both ends to their exit. Each makes its own checks.
func connect(t *testing.T, dialer, listener end) {
	ctx, kill := context.WithCancel(t.Context())
	defer kill()
	var listenerLog strings.Builder
	note := filepath.Join(t.TempDir(), "note")
	l := listener.command(ctx, "listen", testenv.Current().AnyPort(), note)
	l.Stderr = &listenerLog
	stdin, err := l.StdinPipe()
	if err != nil {
		t.Fatal(err)
	}
	stdout, err := l.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := l.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() {
		stdin.Close()
		if err := l.Wait(); err != nil {
			t.Errorf("the listener, %v: %v\n%s", listener, err, &listenerLog)
		}
	}()

	address, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		t.Fatalf("the listener gave no address: %v", err)
	}
	if out, err := dialer.command(ctx, "dial", strings.TrimSpace(address), note).CombinedOutput(); err != nil {
		t.Errorf("the dialer, %v: %v\n%s", dialer, err, out)
		kill() // the listener may still be in Accept
	}
}

func releasePeer(t *testing.T) string {
	binary := os.Getenv(peerVariable)
	if binary != "" {
		return binary
	}
	if testenv.InVM() {
		t.Fatalf("%s is not set, and compiling in the VM is too slow; run \"make test-rdma PKG=./lab/compat\"", peerVariable)
	}
	binary = filepath.Join(t.TempDir(), "release-peer")
	buildRelease(t, binary)
	return binary
}

// buildRelease compiles peer_test.go in the release's tree.
func buildRelease(t *testing.T, binary string) {
	binary, err := filepath.Abs(binary)
	if err != nil {
		t.Fatal(err)
	}
	run := func(failure, dir string, words ...string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), words[0], words[1:]...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOWORK=off")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", failure, err, out)
		}
	}
	tree := t.TempDir()
	archive := filepath.Join(tree, "release.tar")
	run("this test needs git and the history back to "+release+"; in a shallow clone, run \"git fetch --unshallow\"",
		"../..", "git", "archive", "-o", archive, release)
	run("unpacking the release", tree, "tar", "-xf", archive)

	source, err := os.ReadFile("peer_test.go")
	if err != nil {
		t.Fatal(err)
	}
	dir := filepath.Join(tree, "peer")
	if err := os.Mkdir(dir, 0o777); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(dir, "peer_test.go"), source, 0o666); err != nil {
		t.Fatal(err)
	}
	// With -trimpath, the build cache serves the next run, whose folder differs.
	run("building the peer against "+release+", whose public API is all that peer_test.go may use",
		dir, "go", "test", "-c", "-trimpath", "-vet=off", "-o", binary)
}
