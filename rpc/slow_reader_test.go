package rpc

import (
	"context"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// readSlowly asks for far more replies than any buffer holds. For three StallTimeouts it reads
// only size bytes at a time, and must then get all the rest.
func readSlowly(t *testing.T, on carrier, size int64) {
	const calls, pauses = 256, 120
	s := on.serve(t, &ServerConfig{Config: Config{StallTimeout: stallTimeout()}})
	c := on.connect(t, s.address)
	defer c.Close()
	reply := make([]byte, chunkSize)
	s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) { return reply, nil })
	_, err := c.Write(rawPreface(0).opening())
	must(t, err)
	_, err = io.ReadFull(c, make([]byte, prefaceSize+frameHeaderSize))
	must(t, err)
	var requests []byte
	for id := range uint64(calls) {
		requests = append(requests, rawMessage(kindCall, 0, id, message{name: []byte("get")})...)
	}
	sent := start(func() error {
		_, err := c.Write(requests)
		return err
	})
	buf := make([]byte, size)
	for range pauses {
		<-time.After(3 * stallTimeout() / pauses)
		if _, err := io.ReadFull(c, buf); err != nil {
			t.Fatalf("a client that kept reading was dropped: %v", err)
		}
	}
	_, err = io.CopyN(io.Discard, c, calls*(frameHeaderSize+messageHeadSize+chunkSize)-pauses*size)
	must(t, err)
	must(t, await(t, sent))
}

func TestSlowReaderIsNotStalled(t *testing.T) {
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("it takes seconds, and does not depend on the device")
	}
	t.Parallel()
	// A writer that has overflowed to TCP sees nothing until the ring before that has been read.
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, tc := range []struct {
		on   carrier
		size int64
	}{{pipe(), 12 * kib}, {tcp, 12 * kib}, {fabric, 48 * kib}} {
		wg.Go(func() { t.Run(tc.on.name, func(t *testing.T) { readSlowly(t, tc.on, tc.size) }) })
	}
}
