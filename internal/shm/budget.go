package shm

import "go.uber.org/atomic"

// A budget counts the resident memory of the rings that a process writes. Once it is
// spent, no ring grows beyond what two records need.
type budget struct {
	resident, segments atomic.Int64
	limit              int64
}

var process = budget{limit: 256 << 20}

func (b *budget) spent() bool { return b.resident.Load() >= b.limit }

// ample reports whether rings hold so little that an empty one need not wrap at once. Going on
// is faster, because the peer's cache still has the lines that it has just read.
func (b *budget) ample() bool { return b.resident.Load() < b.limit/32 }

// RingBytes returns how much memory the rings that this process writes may have resident.
func RingBytes() int64 { return process.resident.Load() }
