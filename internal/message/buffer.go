package message

import (
	"math/bits"
	"sync"

	"go.uber.org/atomic"
)

const (
	minShift, maxShift = 6, 28

	// A block has up to maxLoans loans at once. One that is shared is small, because any of
	// its loans keeps all of it.
	maxLoans       = 32
	maxSharedBlock = 2 << 10

	loanBits uint64 = 1<<maxLoans - 1
)

type block struct {
	// state has a bit for each loan that has not ended. Above those is the generation, which
	// counts the block's uses and so tells a stale Buffer.
	state atomic.Uint64
	bytes []byte
}

var blocks [maxShift + 1]sync.Pool

func shiftOf(size int) int { return bits.Len(uint(max(size, 1<<minShift) - 1)) }

// lend returns a block of at least size bytes, with that many loans begun.
func lend(size, loans int) (b *block, generation uint64) {
	shift := shiftOf(size)
	b, ok := blocks[shift].Get().(*block)
	if !ok {
		b = &block{bytes: make([]byte, 1<<shift)}
	}
	generation = b.state.Load() + 1<<maxLoans
	b.state.Store(generation | (1<<loans - 1))
	return b, generation
}

// A Buffer is a loan of heap memory. Copies of it stand for the same loan, and the
// zero value for none. One that is never released is collected.
type Buffer struct {
	block *block
	// loan is the generation, and this loan's bit.
	loan       uint64
	start, end uint32
}

// NewBuffer lends size bytes, which may hold what an earlier user left.
func NewBuffer(size int) Buffer {
	b, generation := lend(size, 1)
	return Buffer{b, generation | 1, 0, uint32(size)}
}

func (b Buffer) heldIn(state uint64) bool { return state&(^loanBits|b.loan) == b.loan }

// Bytes returns the memory, or nil once the loan has ended.
func (b Buffer) Bytes() []byte {
	if b.block == nil || !b.heldIn(b.block.state.Load()) {
		return nil
	}
	return b.block.bytes[b.start:b.end:b.end]
}

// Release ends the loan, and reports false if it had ended already.
func (b Buffer) Release() bool {
	for b.block != nil {
		state := b.block.state.Load()
		if !b.heldIn(state) {
			break
		}
		after := state &^ (b.loan & loanBits)
		if b.block.state.CompareAndSwap(state, after) {
			if after&loanBits == 0 {
				blocks[shiftOf(len(b.block.bytes))].Put(b.block)
			}
			return true
		}
	}
	return false
}
