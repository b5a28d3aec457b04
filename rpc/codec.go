package rpc

import (
	"bytes"
	"hash/crc32"
	"sync"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"
)

// minCompressed is the size below which compression is not worth trying.
const minCompressed = 256

var (
	castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

	// Neither constructor can fail with these options. A channel that is made in a bubble of
	// package testing/synctest cannot be used outside it. So the decoder, which has one, is made
	// at the start, and the encoders are used as streams, which need none.
	zstdDecoder, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true),
		zstd.WithDecoderMaxMemory(2*chunkSize), zstd.WithDecoderMaxWindow(2*chunkSize))
	zstdEncoders = sync.Pool{New: func() any {
		e, _ := zstd.NewWriter(nil, zstd.WithWindowSize(chunkSize), zstd.WithEncoderCRC(false), zstd.WithEncoderConcurrency(1))
		return e
	}}
)

func zstdEncode(dst, b []byte) []byte {
	e, out := zstdEncoders.Get().(*zstd.Encoder), bytes.NewBuffer(dst)
	defer zstdEncoders.Put(e)
	e.ResetContentSize(out, int64(len(b)))
	_, _ = e.Write(b) // a Buffer never fails
	_ = e.Close()
	return out.Bytes()
}

// A scratch holds a chunk in any encoding.
type scratch [chunkSize + chunkSize/4]byte

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// A codec is what the two ends agreed to do to bodies.
type codec struct {
	compression Compression
	checksum    bool
}

func (c codec) isIdentity() bool { return c.compression == NoCompression && !c.checksum }

func (c codec) sum(b []byte) uint32 {
	if !c.checksum {
		return 0
	}
	return crc32.Checksum(b, castagnoli())
}

var errChecksum = errorf(DataLoss, "the body failed its CRC32C check; it was changed during the call, or damaged on the way")

// encode makes a chunk of b. If it returns a scratch, the chunk lies there, and
// the caller gives it to recycle afterwards.
func (c codec) encode(b []byte) (chunk, *scratch) {
	raw := chunk{size: len(b), sum: c.sum(b), bytes: b}
	if c.compression == NoCompression || len(b) < minCompressed {
		return raw, nil
	}
	buf := scratches.Get().(*scratch)
	var packed []byte
	if c.compression == Snappy {
		packed = s2.EncodeSnappy(buf[:], b)
	} else {
		packed = zstdEncode(buf[:0], b)
	}
	if len(packed) <= len(b)-len(b)/16 {
		raw.compressed, raw.bytes = true, packed
	}
	return raw, buf
}

func recycle(buf *scratch) {
	if buf != nil {
		scratches.Put(buf)
	}
}

// decode fills dst, whose length is the chunk's size, and never writes beyond it.
// intact is false if the checksum fails, and an error is a breach of the protocol.
func (c codec) decode(dst []byte, in chunk) (intact bool, err error) {
	dst = dst[:len(dst):len(dst)] // the decoders go by capacity
	decoded := in.bytes
	switch {
	case !in.compressed:
		copy(dst, in.bytes)
	case c.compression == Snappy:
		if size, sizeErr := s2.DecodedLen(in.bytes); sizeErr != nil || size != len(dst) {
			return false, errMisencoded
		}
		decoded, err = s2.Decode(dst, in.bytes)
	case c.compression == Zstd && len(dst) > 0:
		decoded, err = zstdDecoder.DecodeAll(in.bytes, dst[:0])
		if err == nil {
			copy(dst, decoded) // it is there already, unless the decoder moved it
		}
	default:
		return false, errMisencoded
	}
	if err != nil || len(decoded) != len(dst) {
		return false, errMisencoded
	}
	return !c.checksum || c.sum(dst) == in.sum, nil
}

var errMisencoded = violation("it sent a body that does not decode to its stated size")

// decodeInto is like decode for a list of buffers.
func (c codec) decodeInto(dst segments, in chunk) (intact bool, err error) {
	if len(dst) > 0 && len(dst[0]) >= in.size {
		return c.decode(dst[0][:in.size], in)
	}
	buf := scratches.Get().(*scratch)
	defer recycle(buf)
	intact, err = c.decode(buf[:in.size], in)
	if err == nil {
		dst.fill(buf[:in.size])
	}
	return intact, err
}
