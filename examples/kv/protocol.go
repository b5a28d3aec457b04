package main

import (
	"crypto/sha256"
	"encoding/binary"
)

// The server's first message is the rcqp.Remote of all its blocks. After that the client sends an
// op and up to maxBatch keys, and the server answers with a slot for each. The client has a lease on
// those slots while it reads or writes them, and then sends opDone, or opCommit for a put.
const (
	opGet    = 'g'
	opPut    = 'p'
	opCommit = 'c'
	opDone   = 'd'

	// noSlot answers a get of a key that is missing, and a put of one that needs or gets no room.
	noSlot = 1<<32 - 1

	blockSize  = 64 << 10
	maxBatch   = 1024
	maxMessage = 1 + maxBatch*len(key{})
)

var le = binary.LittleEndian

// A key names a block by all that it was computed from, so a block never changes.
type key [sha256.Size]byte

// keysOf returns a key for each token of a prompt, which stands for the prompt up to there.
func keysOf(tokens []string) []key {
	keys := make([]key, len(tokens))
	var last key
	for i, token := range tokens {
		last = sha256.Sum256(append(last[:], token...))
		keys[i] = last
	}
	return keys
}
