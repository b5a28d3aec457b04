package main

import (
	"os"
	"testing"
)

func TestStreamRows(t *testing.T) {
	rows := map[string]int{"sluice-stream-shm": 2, "sluice-stream-buffers-shm": 1, "grpc-tcp": 2}
	if os.Getenv("RDMA_ADDR") != "" {
		t.Skip("it does not depend on the fabric")
	}
	out, err := bench(t, append(smokeArgs(), "-workloads", "^stream")...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, rows)
}
