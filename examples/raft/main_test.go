package main

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"
)

func TestCluster(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", "")
	// The transport is demanded by name. With "tcp", a dial that meets a node as it
	// dies may rightly fall back to TCP.
	s := settings{network: "tcp", host: "127.0.0.1", heartbeat: time.Second}
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		s.network, s.host, s.heartbeat = "rdma", addr, 2*time.Second
	} else if runtime.GOOS == "linux" {
		s.network = "shm"
	}
	// A file, unlike t.Output, may be written by raft's goroutines after the test ends.
	raftLog, err := os.Create(filepath.Join(t.TempDir(), "raft.log"))
	if err != nil {
		t.Fatal(err)
	}
	defer raftLog.Close()
	s.raftLog = raftLog

	var out strings.Builder
	err = run(t.Context(), s, &out)
	want := regexp.MustCompile(`^3 nodes elected node[1-3]\.
3 nodes hold the same 32 values\.
node4 replaced node[12], and got 32 values from a snapshot\.
The leader (node\d) was lost, and 2 nodes elected (node\d)\.
2 nodes hold the same 65 values\.
Sent [1-9]\d{3,} KiB over ` + s.network + `\.
$`)
	if leaders := want.FindStringSubmatch(out.String()); err != nil || leaders == nil || leaders[1] == leaders[2] {
		logged, _ := os.ReadFile(raftLog.Name())
		t.Fatalf("error %v, output:\n%s\nwant two different leaders in:\n%s\nraft's log:\n%s", err, &out, want, logged)
	}
}

func TestResetWithSluiceTurnedOff(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", "off")
	s, err := listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	c, err := s.Dial(raft.ServerAddress(s.Addr().String()), time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	s.reset()
	if _, err := c.Write([]byte{1}); !errors.Is(err, net.ErrClosed) {
		t.Errorf("a write after the reset: %v", err)
	}
}
