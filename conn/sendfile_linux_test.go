package conn_test

import (
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
)

// readCalls counts the process's read and sendfile calls. splice is not among them.
func readCalls(t *testing.T) int {
	text, err := os.ReadFile("/proc/self/io")
	if err != nil {
		t.Skip("the kernel does not count I/O:", err)
	}
	_, rest, _ := strings.Cut(string(text), "syscr:")
	n, err := strconv.Atoi(strings.Fields(rest)[0])
	noError(t, err)
	return n
}

// A copy through user space takes a read for every 32 KiB, at each of three steps.
func TestFallbackKeepsSendfileAndSplice(t *testing.T) {
	const size = 16 << 20
	s := loopback(t, "tcp", conn.TCP)
	s.config.Transports = []conn.Transport{conn.TCP}
	origin, relayIn := s.pair(t)
	relayOut, sink := s.pair(t)
	data, dir := noise(2, size), t.TempDir()
	noError(t, os.WriteFile(filepath.Join(dir, "in"), data, 0o600))
	in, err := os.Open(filepath.Join(dir, "in"))
	noError(t, err)
	defer in.Close()
	out, err := os.Create(filepath.Join(dir, "out"))
	noError(t, err)
	defer out.Close()

	before := readCalls(t)
	copyAll := func(dst duplex, src io.Reader) task {
		return spawn(func() error {
			if _, err := io.Copy(dst, src); err != nil {
				return err
			}
			return dst.CloseWrite()
		})
	}
	tasks := []task{copyAll(origin, in), copyAll(relayOut, relayIn)}
	_, err = io.Copy(out, sink)
	noError(t, err)
	waitAll(t, tasks...)
	if calls := readCalls(t) - before; calls >= size/(32<<10) {
		t.Errorf("the copies took %d read calls", calls)
	}

	got, err := os.ReadFile(out.Name())
	noError(t, err)
	noError(t, sameBytes(got, data))
	if a, b := relayIn.(*conn.Conn).Stats(), relayOut.(*conn.Conn).Stats(); a.BytesRead != size || b.BytesWritten != size {
		t.Errorf("the relay counts %+v and %+v", a, b)
	}
}
