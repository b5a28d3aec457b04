package main

import (
	"encoding/xml"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestMain(m *testing.M) {
	runIfChild()
	// The race detector would hold up each child's exit for a second.
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0")
	m.Run()
}

func bench(t *testing.T, args ...string) (string, error) {
	o, err := parseFlags(args, io.Discard)
	if err != nil {
		return "", err
	}
	var out strings.Builder
	err = run(t.Context(), o, &out, &out)
	return out.String(), err
}

func smokeArgs() []string {
	args := []string{"-rounds", "1", "-duration", "1ms"}
	if os.Getenv("RDMA_ADDR") != "" {
		args = append(args, "-fabric", "rdma", "-contenders", "sluice")
	}
	if os.Getenv("VM_FABRIC") == "siw" { // iWARP cannot share its port with TCP
		args = append(args, "-contenders", "sluice-(sluice|rdma|rpc|msg|stream)")
	}
	return args
}

// TestSmoke checks that each workload runs to the end with intact data. It
// holds no figure to a target.
func TestSmoke(t *testing.T) {
	rows := map[string]int{
		"sluice-tcp": 7, "sluice-sluice": 7, "sluice-shm": 7, "sluice-fallback": 3,
		"go-tcp": 7, "go-tcp-spin": 3, "bare-ring": 3, "sluice-rpc-shm": 3, "grpc-tcp": 3, "net-rpc-tcp": 3,
		"http-on-shm": 1, "grpc-on-shm": 1, "netpoll-on-shm": 1, "netpoll-on-tcp": 1,
	}
	args := append(smokeArgs(), "-workloads", "^(rtt|write|rpc|http|grpc|netpoll|one|echo-64c|paced)")
	if os.Getenv("RDMA_ADDR") != "" {
		rows, args = map[string]int{"sluice-rdma": 2, "sluice-sluice": 2, "sluice-rpc-rdma": 1}, append(args, "-workloads", "^(rtt|write-64k|rpc-pull)")
	}
	rows["sluice-rpc-read"] = 0 // its workloads are optional
	out, err := bench(t, args...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, rows)
}

func wantRows(t *testing.T, out string, rows map[string]int) {
	t.Helper()
	t.Log(out)
	for name, want := range rows {
		if got := len(regexp.MustCompile(`(?m)^`+name+` +\d.* \d+\.\d{3}$`).FindAllString(out, -1)); got != want {
			t.Errorf("%s has %d complete rows, want %d", name, got, want)
		}
	}
}

func TestOtherOutputs(t *testing.T) {
	if os.Getenv("RDMA_ADDR") != "" {
		t.Skip("they do not depend on the fabric")
	}
	self, err := os.Executable()
	dir := t.TempDir()
	out, runErr := bench(t, append(smokeArgs(), "-contenders", "sluice-shm", "-workloads", "^(sizes-rtt-(64|256)$|scale)", "-connections", "20",
		"-benchstat", "-charts", dir, "-remote", "env "+self)...)
	if err != nil || runErr != nil {
		t.Fatal(err, runErr)
	}
	for _, want := range []string{`BenchmarkSizes_rtt_256/contender=sluice-shm 1 \S+ ns/op \S+ p50-ns`, `sluice-shm +20 +1 B +\d+/s`} {
		if !regexp.MustCompile("(?m)^" + want).MatchString(out) {
			t.Errorf("want %s in:\n%s", want, out)
		}
	}
	svg, err := os.ReadFile(filepath.Join(dir, "latency.svg"))
	if err != nil || xml.Unmarshal(svg, new(any)) != nil || !regexp.MustCompile(`points="80,\d+ 590,\d+ "`).Match(svg) {
		t.Errorf("%v\n%s", err, svg)
	}
}

func TestProfiles(t *testing.T) {
	dir := t.TempDir()
	_, err := bench(t, "-rounds", "1", "-duration", "1ms", "-workloads", "rtt-64", "-contenders", "go-tcp",
		"-profile-client", dir, "-profile-server", dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, side := range []string{"client", "server"} {
		data, err := os.ReadFile(filepath.Join(dir, "rtt-64.go-tcp.1."+side+".pprof"))
		if len(data) == 0 {
			t.Errorf("the %s's profile is empty; error %v", side, err)
		}
	}
}

func TestBadFlags(t *testing.T) {
	t.Setenv("RDMA_ADDR", "")
	for args, want := range map[string]string{
		"-fabric pigeon":                        "shm or rdma",
		"-fabric rdma":                          "needs -host",
		"-rounds 0":                             "positive",
		"-workloads (":                          "regexp",
		"-workloads pigeon":                     "select nothing",
		"-against no-such-revision":             "git history",
		"-against HEAD -remote true":            "one host",
		"-build-only file":                      "needs -against",
		"-workloads wait-one-proc -remote true": "one host",
		"rtt-64":                                "unexpected argument",
	} {
		_, err := bench(t, strings.Fields(args)...)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}

// A corruptingConn flips a bit in every write of one size.
type corruptingConn struct {
	net.Conn
	size int
}

func (c corruptingConn) Write(p []byte) (int, error) {
	if len(p) == c.size {
		p = append([]byte{p[0] ^ 1}, p[1:]...)
	}
	return c.Conn.Write(p)
}

func TestVerifyNoticesCorruption(t *testing.T) {
	for _, w := range workloads {
		if (!runsAlone(w) || w.optional) && w.kind != kindFanIn {
			continue
		}
		c, err := w.overConn.connect(func() (net.Conn, error) {
			near, far := net.Pipe()
			go w.overConn.handle(far, w.size) //nolint:errcheck // it ends when near closes
			return corruptingConn{near, w.size}, nil
		}, w.size)
		if err != nil {
			t.Fatal(err)
		}
		err = c.verify()
		if err == nil || !strings.Contains(err.Error(), "differs") {
			t.Errorf("%s: got %v, want a mismatch", w.name, err)
		}
		c.Close()
	}
}

func TestEnvironmentAndFanInWorkloads(t *testing.T) {
	if inVM() {
		t.Skip("2,000 writers take too long in the VM")
	}
	out, err := bench(t, append(smokeArgs(), "-contenders", "sluice-shm", "-workloads", "wait-(one-proc|poll-never)|fanin")...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, map[string]int{"sluice-shm": 4})
	wantLines(t, out, `sluice-shm against itself in fanin-1: throughput \d+\.\d\dx`)
}

func TestFallbackDoesNotPassForTheFabric(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	w := &workload{size: 1, overConn: &connWorkload{echo, connectPinger}}
	_, err = joiningProgram(fabricSHM, "tcp").connect(t.Context(), w, l.Addr().String())
	if err == nil || !strings.Contains(err.Error(), "on tcp, and not on shm") {
		t.Errorf("a plain server gave %v", err)
	}
	w.unasked = true
	c, err := joiningProgram(fabricSHM, "tcp").connect(t.Context(), w, l.Addr().String())
	if err != nil {
		t.Fatalf("a workload that must not ask gave %v", err)
	}
	c.Close()
}

func TestShortConnections(t *testing.T) {
	out, err := bench(t, append(smokeArgs(), "-workloads", "short", "-contenders", "sluice-(tcp|sluice)|go-tcp")...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, map[string]int{"sluice-tcp": 1, "sluice-sluice": 1, "sluice-tcp-to-plain": 1, "go-tcp": 1})
	wantLines(t, out, `sluice-tcp-to-plain takes .* CPU time, and .* of its time`)
}

func TestQuietConnection(t *testing.T) {
	if inVM() {
		t.Skip("it does not depend on the fabric")
	}
	out, err := bench(t, append(smokeArgs(), "-workloads", "quiet", "-contenders", "sluice-tcp|go-tcp")...)
	if err != nil {
		t.Fatal(err)
	}
	wantLines(t, out, `sluice-tcp takes .* of go-tcp's CPU time\.`)
}
