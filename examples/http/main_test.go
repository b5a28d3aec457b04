package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"runtime"
	"strings"
	"testing"
)

// testSite returns where to run, and the transport that must result.
func testSite(t *testing.T) (site, string) {
	t.Setenv("SLUICE_TRANSPORTS", "")
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		return site{"rdma", addr}, "rdma"
	}
	if runtime.GOOS == "linux" {
		return site{"tcp", "127.0.0.1"}, "shm"
	}
	return site{"tcp", "127.0.0.1"}, "tcp"
}

func checkRun(t *testing.T, s site, transport string) {
	var out strings.Builder
	if err := run(t.Context(), s, &out); err != nil {
		t.Fatalf("%v, after:\n%s", err, &out)
	}
	want := fmt.Sprintf(`HTTP/1.1 over %[1]s: verified 8 echoes of 256 KiB; connections used: 1.
HTTP/2.0 with TLS 1.3 over %[1]s: verified 8 echoes of 256 KiB; connections used: 1.
ReverseProxy over %[1]s, then %[1]s: verified 256 KiB that came back after a half-close.
`, transport)
	if out.String() != want {
		t.Errorf("got:\n%swant:\n%s", &out, want)
	}
}

func TestHTTP(t *testing.T) {
	s, transport := testSite(t)
	checkRun(t, s, transport)
}

func TestHTTPOnTheTCPFallback(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", "tcp")
	checkRun(t, site{"tcp", "127.0.0.1"}, "tcp")
}

func TestHTTPWithSluiceTurnedOff(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", "off")
	checkRun(t, site{"tcp", "127.0.0.1"}, "tcp")
}

func TestClientWithoutSluice(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", "")
	addr, stop, err := site{"tcp", "127.0.0.1"}.serve(http.HandlerFunc(echo), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	client := &http.Client{Transport: &http.Transport{}}
	defer client.CloseIdleConnections()
	reply, err := post(t.Context(), client, "http://"+addr)
	if err != nil {
		t.Fatal(err)
	}
	if got := reply.Header.Get(transportHeader); got != "tcp" {
		t.Errorf("the server saw transport %q, want tcp", got)
	}
}

func TestChangedEchoIsNoticed(t *testing.T) {
	s, _ := testSite(t)
	addr, stop, err := s.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		_, _ = w.Write(make([]byte, n))
	}), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	client := &http.Client{Transport: s.transport(nil)}
	defer client.CloseIdleConnections()
	if _, err := post(t.Context(), client, "http://"+addr); err == nil || !strings.Contains(err.Error(), "not the echo") {
		t.Fatalf("got %v, want a mismatch", err)
	}
}
