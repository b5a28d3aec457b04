package main

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"net"
	"time"
)

// kindWrite: the client sends a message and does not wait.
const kindWrite kind = "write"

func init() {
	writes := &connWorkload{sink, connectWriter}
	workloads = append(workloads,
		&workload{name: "write-64k", title: "64 KiB writes", kind: kindWrite, size: 64 << 10, figure: throughput, overConn: writes},
		&workload{name: "write-64", title: "64 B writes", kind: kindWrite, size: 64, figure: rate, overConn: writes},
	)
}

// A batch is a header (the number of bytes, and whether to sum them) and then
// those bytes. The server answers with their CRC, or zero, once it has read the
// last one, so bytes that merely sit in a buffer are never counted as sent.
const (
	batchHeaderSize = 9
	batchAnswerSize = 4

	// sinkReadSize is every contender's read size, so each may gather small writes.
	sinkReadSize = 64 << 10
)

func sink(c net.Conn, size int) error {
	buf := make([]byte, max(size, sinkReadSize))
	for {
		if _, err := io.ReadFull(c, buf[:batchHeaderSize]); err != nil {
			return err
		}
		left, summed := binary.LittleEndian.Uint64(buf), buf[8] != 0
		var sum uint32
		for left > 0 {
			n, err := c.Read(buf[:min(left, uint64(len(buf)))])
			if err == io.EOF {
				return io.ErrUnexpectedEOF
			} else if err != nil {
				return err
			}
			if summed {
				sum = crc32.Update(sum, crc32.IEEETable, buf[:n])
			}
			left -= uint64(n)
		}
		if _, err := c.Write(binary.LittleEndian.AppendUint32(buf[:0], sum)); err != nil {
			return err
		}
	}
}

type writer struct {
	net.Conn
	message []byte
	control [batchHeaderSize]byte
}

func connectWriter(dial func() (net.Conn, error), size int) (client, error) {
	c, err := dial()
	if err != nil {
		return nil, err
	}
	return &writer{Conn: c, message: make([]byte, size)}, nil
}

func (w *writer) beginBatch(n int, summed bool) error {
	binary.LittleEndian.PutUint64(w.control[:], uint64(n)*uint64(len(w.message)))
	w.control[8] = 0
	if summed {
		w.control[8] = 1
	}
	_, err := w.Write(w.control[:])
	return err
}

func (w *writer) endBatch(wantSum uint32) error {
	if _, err := io.ReadFull(w.Conn, w.control[:batchAnswerSize]); err != nil {
		return err
	}
	if binary.LittleEndian.Uint32(w.control[:]) != wantSum {
		return errors.New("the server's checksum differs from that of the bytes sent")
	}
	return nil
}

func (w *writer) verify() error {
	if err := w.beginBatch(verifiedOperations, true); err != nil {
		return err
	}
	var sum uint32
	for range verifiedOperations {
		rand.Read(w.message)
		sum = crc32.Update(sum, crc32.IEEETable, w.message)
		if _, err := w.Write(w.message); err != nil {
			return err
		}
	}
	return w.endBatch(sum)
}

func (w *writer) run(n int, times []time.Duration) error {
	if err := w.beginBatch(n, false); err != nil {
		return err
	}
	watch := startStopwatch(times)
	for i := range n {
		if _, err := w.Write(w.message); err != nil {
			return err
		}
		watch.lap(i)
	}
	return w.endBatch(0)
}
