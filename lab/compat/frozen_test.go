//go:build linux

package compat

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

func init() {
	r := streamRole(conn.Config{}, fillFrozenPeer)
	r.currentOnly = true // the release's Close waits for its peer
	roles["fill and close"], roles["fill and close on tcp"] = r, r.onTCP()
}

// fillFrozenPeer stops the peer, and writes until the connection takes no more.
func fillFrozenPeer(c *conn.Conn) error {
	var pid int
	if _, err := fmt.Fscanln(c, &pid); err != nil {
		return err
	}
	if err := freezeUntilExit(pid); err != nil {
		return err
	}
	for data, written := pattern(frozenSize), 0; ; {
		_ = c.SetWriteDeadline(time.Now().Add(shortLiveness() / 4))
		n, err := c.Write(data[written:][:1000])
		written += n
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return os.WriteFile(os.Getenv(noteVariable), []byte(strconv.Itoa(written)), 0o666)
		}
		if err != nil {
			return err
		}
	}
}

// freezeUntilExit leaves a shell to wake the process once this one has gone, and with it
// the writing end of a pipe.
func freezeUntilExit(pid int) error {
	var pipe [2]int
	if err := syscall.Pipe2(pipe[:], syscall.O_CLOEXEC); err != nil {
		return err
	}
	waker := exec.Command("sh", "-c", fmt.Sprint("read line; kill -CONT ", pid))
	waker.Stdin = os.NewFile(uintptr(pipe[0]), "pipe")
	if err := errors.Join(waker.Start(), syscall.Kill(pid, syscall.SIGSTOP)); err != nil {
		return err
	}
	for !stopped(pid) {
		time.Sleep(time.Millisecond)
	}
	return nil
}

func stopped(pid int) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", pid))
	for _, thread := range threads {
		stat, err := os.ReadFile(thread)
		if err == nil && !bytes.Contains(stat, []byte(") T ")) {
			return false
		}
	}
	return true
}
