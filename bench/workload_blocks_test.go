package main

import (
	"os"
	"runtime"
	"testing"
)

func TestBlocks(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("shm and the row for readv need Linux")
	}
	rows := map[string]int{"sluice-rcqp-shm": 1, "sluice-buffers-shm": 1, "sluice-rcqp-tcp": 2, "sluice-buffers-tcp": 2, "go-tcp-vectored": 2}
	args := smokeArgs()
	if os.Getenv("RDMA_ADDR") != "" {
		rows, args = map[string]int{"sluice-rcqp-rdma": 1, "sluice-buffers-rdma": 1}, append(args, "-contenders", "sluice")
	}
	out, err := bench(t, append(args, "-workloads", "blocks-(read-4k|write-4k-delay)$")...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, rows)
}
