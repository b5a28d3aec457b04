package main

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
)

// testSite returns where to run, and the transport that must result.
func testSite(t *testing.T) (network, host string, want conn.Transport) {
	t.Setenv("SLUICE_TRANSPORTS", "")
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		return "rdma", addr, conn.RDMA
	}
	if runtime.GOOS == "linux" {
		return "tcp", "127.0.0.1", conn.SHM
	}
	return "tcp", "127.0.0.1", conn.TCP
}

func TestHealth(t *testing.T) {
	network, host, transport := testSite(t)
	checkRun(t, network, host, transport)
}

func TestHealthWithSluiceTurnedOff(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", "off")
	checkRun(t, "tcp", "127.0.0.1", conn.TCP)
}

func checkRun(t *testing.T, network, host string, transport conn.Transport) {
	var out strings.Builder
	if err := run(t.Context(), network, host, &out); err != nil {
		t.Fatalf("%v, after:\n%s", err, &out)
	}
	want := fmt.Sprintf("Check over %[1]v: SERVING\nWatch over %[1]v: SERVING\nWatch over %[1]v: NOT_SERVING\n", transport)
	if out.String() != want {
		t.Errorf("got:\n%swant:\n%s", &out, want)
	}
}
