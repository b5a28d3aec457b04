package main

import (
	"crypto/rand"
	"hash/crc32"
	"net"
	"time"
)

// kindFanIn: goroutines write on one connection, and do not wait.
const kindFanIn kind = "fan-in"

func init() {
	add := func(name, title string, writers int, reference *workload) *workload {
		w := &workload{
			name: name, title: title, optional: true, kind: kindFanIn, size: 64 << 10, figure: throughput,
			overConn: &connWorkload{sink, connectWriters(writers)}, reference: reference,
			minOperations: 2 * writers, // or most would never write
		}
		workloads = append(workloads, w)
		return w
	}
	one := add("fanin-1", "64 KiB writes, 1 writer", 1, nil)
	add("fanin-2000", "64 KiB writes, 2,000 writers on one connection", 2000, one)
}

// A fanIn's goroutines all send the same message, so that their number changes the
// contention and not the memory that is read.
type fanIn struct {
	*writer
	writers *callClient
}

func connectWriters(count int) func(func() (net.Conn, error), int) (client, error) {
	return func(dial func() (net.Conn, error), size int) (client, error) {
		c, err := dial()
		if err != nil {
			return nil, err
		}
		w := &writer{Conn: c, message: make([]byte, size)}
		callers := make([]caller, count)
		for i := range callers {
			callers[i] = func(bool) error {
				_, err := w.Write(w.message)
				return err
			}
		}
		return fanIn{w, joinCallers(size, c, callers)}, nil
	}
}

// verify also notices writes that interleave, since they change the checksum.
func (f fanIn) verify() error {
	n := verifiedBytes / len(f.message)
	rand.Read(f.message)
	var sum uint32
	for range n {
		sum = crc32.Update(sum, crc32.IEEETable, f.message)
	}
	return f.batch(n, nil, true, sum)
}

func (f fanIn) run(n int, times []time.Duration) error { return f.batch(n, times, false, 0) }

func (f fanIn) batch(n int, times []time.Duration, summed bool, sum uint32) error {
	if err := f.beginBatch(n, summed); err != nil {
		return err
	}
	if err := f.writers.run(n, times); err != nil {
		return err
	}
	return f.endBatch(sum)
}

func (f fanIn) Close() error { return f.writers.Close() }
