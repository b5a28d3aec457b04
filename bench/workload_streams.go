package main

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"sync"
	"time"
)

// kindStream: the client sends a message on an RPC stream and does not wait.
const kindStream kind = "stream"

func init() {
	workloads = append(workloads,
		&workload{name: "stream-64", title: "64 B messages on an RPC stream", kind: kindStream, size: 64, figure: rate},
		&workload{name: "stream-1m", title: "1 MiB messages on an RPC stream", kind: kindStream, size: 1 << 20, figure: throughput},
	)
}

// A messageStream is one end of any library's stream. What Recv returns is valid until the next.
type messageStream interface {
	Send(msg []byte) error
	Recv() ([]byte, error)
}

// sinkStream is like sink, but a batch's header counts messages.
func sinkStream(st messageStream, size int) error {
	for {
		header, err := st.Recv()
		if err != nil {
			return err
		}
		n, summed := binary.LittleEndian.Uint64(header), header[8] != 0
		var sum uint32
		for range n {
			msg, err := st.Recv()
			if err != nil {
				return err
			}
			if len(msg) != size {
				return errors.New("a message has the wrong size")
			}
			if summed {
				sum = crc32.Update(sum, crc32.IEEETable, msg)
			}
		}
		if err := st.Send(binary.LittleEndian.AppendUint32(nil, sum)); err != nil {
			return err
		}
	}
}

type streamClient struct {
	stream  messageStream
	message []byte
	hangUp  func() error
}

func newStreamClient(st messageStream, size int, connection io.Closer) *streamClient {
	message := make([]byte, size)
	rand.Read(message)
	return &streamClient{st, message, sync.OnceValue(connection.Close)}
}

func (c *streamClient) Close() error { return c.hangUp() }

func (c *streamClient) beginBatch(n int, summed byte) error {
	return c.stream.Send(append(binary.LittleEndian.AppendUint64(nil, uint64(n)), summed))
}

func (c *streamClient) endBatch(wantSum uint32) error {
	answer, err := c.stream.Recv()
	if err == nil && binary.LittleEndian.Uint32(answer) != wantSum {
		return errors.New("the server's checksum differs from that of the messages sent")
	}
	return err
}

func (c *streamClient) verify() error {
	n := min(verifiedOperations, verifiedBytes/len(c.message))
	if err := c.beginBatch(n, 1); err != nil {
		return err
	}
	var sum uint32
	for range n {
		msg := make([]byte, len(c.message)) // gRPC uses it after Send has returned
		rand.Read(msg)
		sum = crc32.Update(sum, crc32.IEEETable, msg)
		if err := c.stream.Send(msg); err != nil {
			return err
		}
	}
	return c.endBatch(sum)
}

func (c *streamClient) run(n int, times []time.Duration) error {
	if err := c.beginBatch(n, 0); err != nil {
		return err
	}
	watch := startStopwatch(times)
	for i := range n {
		if err := c.stream.Send(c.message); err != nil {
			return err
		}
		watch.lap(i)
	}
	return c.endBatch(0)
}
