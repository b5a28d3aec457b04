package main

import (
	"context"
	"net"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/rpc"
)

// With this variable set, the test binary is the quickstart itself.
const beMain = "QUICKSTART_TEST_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(beMain) != "" {
		main()
		return
	}
	m.Run()
}

func quickstart(t *testing.T, args ...string) (string, error) { return quickstartOn(t, "", args...) }

func quickstartOn(t *testing.T, transports string, args ...string) (string, error) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), self, append(args, "-duration", "50ms")...)
	cmd.Env = append(os.Environ(), beMain+"=1", "SLUICE_TRANSPORTS="+transports)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func TestQuickstart(t *testing.T) {
	var args []string
	transport := "tcp"
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		args, transport = []string{"-network", "rdma", "-host", addr}, "rdma"
	} else if runtime.GOOS == "linux" {
		transport = "shm"
	}
	out, err := quickstart(t, args...)
	if err != nil || strings.Contains(out, "quickstart server:") {
		t.Fatalf("error %v, output:\n%s", err, out)
	}
	call := `8388608 bytes moved by READ, and 0 by stream`
	if transport != "rdma" || os.Getenv("VM_FABRIC") == "siw" {
		call = ` 0 bytes moved by READ, and 8388608 by stream\.\nREAD is off: \w`
	}
	for _, want := range []string{
		call,
		`Sluice \(` + transport + `\) +[\d.]+ µs +\d+ MB/s`,
		`Go's TCP +[\d.]+ µs +\d+ MB/s`,
		`Verified [1-9]\d* bytes`,
	} {
		if !regexp.MustCompile(want).MatchString(out) {
			t.Errorf("nothing matches %q in:\n%s", want, out)
		}
	}
}

func TestWithSluiceTurnedOff(t *testing.T) {
	if os.Getenv("RDMA_ADDR") != "" {
		t.Skip("it uses no device")
	}
	if out, err := quickstartOn(t, "off"); err != nil || !strings.Contains(out, "Sluice (tcp)") {
		t.Fatalf("error %v, output:\n%s", err, out)
	}
}

func TestUnknownNetwork(t *testing.T) {
	if out, err := quickstart(t, "-network", "pigeon"); err == nil || !strings.Contains(out, "pigeon") {
		t.Fatalf("want a failure that names the network; got error %v, output:\n%s", err, out)
	}
}

// A corruptingConn flips a bit in every write of one size.
type corruptingConn struct {
	*net.TCPConn
	size int
}

func (c corruptingConn) Write(p []byte) (int, error) {
	if len(p) == c.size {
		p = append([]byte(nil), p...)
		p[len(p)-1] ^= 1
	}
	return c.TCPConn.Write(p)
}

func TestCorruptionIsNoticed(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	go serve(l) //nolint:errcheck // it ends with an error when l closes
	for size, want := range map[int]string{pingSize: "came back changed", chunkSize: "checksum"} {
		c, err := net.Dial("tcp", l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		_, err = measure(corruptingConn{c.(*net.TCPConn), size})
		c.Close()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("corrupting %d-byte writes: got %v, want %q", size, err, want)
		}
	}
}

func TestChangedBodyIsNoticed(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := rpc.NewServer(nil)
	defer server.Close()
	server.HandleFunc(methodEcho, func(_ context.Context, req []byte) ([]byte, error) {
		req[len(req)-1] ^= 1
		return req, nil
	})
	go server.Serve(l) //nolint:errcheck // it ends with an error when the server closes
	if _, err := largeCall("tcp", l.Addr().String()); err == nil || !strings.Contains(err.Error(), "came back changed") {
		t.Fatalf("got %v, want a mismatch", err)
	}
}
