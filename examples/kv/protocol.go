package main

import (
	"encoding/binary"
	"hash/crc32"
)

// The server's first message is replyOK and the rcqp.Remote of its slots. After that,
// each request gets one reply. A request is an op, the key's length in one byte, the
// key, and for opPut the value.
const (
	opPut    = 'p'
	opLocate = 'l'

	replyOK      = 'k' // to a request, a location follows
	replyMissing = 'm'
	replyError   = 'e' // its text follows
)

// A slot holds a version, a checksum of that version and the value, and the value.
// No version is used twice, even for another key.
const (
	slotSize   = 4096
	headerSize = 12
	maxValue   = slotSize - headerSize
	maxKey     = 255
	maxMessage = 2 + maxKey + maxValue
)

var le = binary.LittleEndian

// A location says where one version of a value was put.
type location struct {
	Version      uint64
	Slot, Length uint32
}

func (at location) offset() int64 { return int64(at.Slot) * slotSize }

func checksum(version, value []byte) uint32 {
	return crc32.Update(crc32.ChecksumIEEE(version), crc32.IEEETable, value)
}

func fillSlot(slot []byte, version uint64, value []byte) {
	le.PutUint64(slot, version)
	le.PutUint32(slot[8:], checksum(slot[:8], value))
	copy(slot[headerSize:], value)
}

// intact reports whether a copy of a slot holds all of this version. A READ that meets a
// write sees any mix of old and new bytes, so the version alone would not be enough.
func intact(slot []byte, version uint64) bool {
	return le.Uint64(slot) == version && le.Uint32(slot[8:]) == checksum(slot[:8], slot[headerSize:])
}
