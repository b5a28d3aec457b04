package rpc

import (
	"bytes"
	"hash/crc32"
	"sync"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/vector"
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

// A scratch holds a chunk as it is, and compressed.
type scratch struct {
	raw    [chunkSize]byte
	packed [chunkSize + chunkSize/4]byte
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func newScratch() *scratch    { return scratches.Get().(*scratch) }
func (buf *scratch) recycle() { scratches.Put(buf) }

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

// sumOf is sum for the program's own memory.
func (c codec) sumOf(bufs ...[]byte) (sum uint32, err error) {
	defer fault.Catch(&err, fault.Arm())
	for i := 0; c.checksum && i < len(bufs); i++ {
		sum = crc32.Update(sum, castagnoli(), bufs[i])
	}
	return sum, nil
}

var errChecksum = errorf(DataLoss, "the body failed its CRC32C check; it was changed during the call, or damaged on the way")

// encode makes a chunk of body, in buf. It fails only with the memory.
func (c codec) encode(buf *scratch, body [][]byte) (chunk, error) {
	b := buf.raw[:vector.Size(body)]
	if err := fault.Gather(b, body); err != nil {
		return chunk{}, err
	}
	raw := chunk{size: len(b), sum: c.sum(b), bytes: b}
	if c.compression == NoCompression || len(b) < minCompressed {
		return raw, nil
	}
	var packed []byte
	if c.compression == Snappy {
		packed = s2.EncodeSnappy(buf.packed[:], b)
	} else {
		packed = zstdEncode(buf.packed[:0], b)
	}
	if len(packed) <= len(b)-len(b)/16 {
		raw.compressed, raw.bytes = true, packed
	}
	return raw, nil
}

var errMisencoded = violation("it sent a body that does not decode to its stated size")

// decompress never writes beyond dst, whose length is the chunk's size.
func (c codec) decompress(dst, packed []byte) (b []byte, err error) {
	dst = dst[:len(dst):len(dst)] // the decoders go by capacity
	switch {
	case c.compression == Snappy:
		if size, err := s2.DecodedLen(packed); err == nil && size == len(dst) {
			return s2.Decode(dst, packed)
		}
	case c.compression == Zstd && len(dst) > 0:
		return zstdDecoder.DecodeAll(packed, dst[:0])
	}
	return nil, errMisencoded
}

// decodeInto puts as much of a chunk into dst as that holds. A failure ends the call, and an error
// the connection.
func (c codec) decodeInto(dst [][]byte, in chunk) (failure *Error, err error) {
	b := in.bytes
	if in.compressed {
		buf := newScratch()
		defer buf.recycle()
		b, err = c.decompress(buf.raw[:in.size], b)
	}
	switch {
	case err != nil || len(b) != in.size:
		return nil, errMisencoded
	case c.checksum && c.sum(b) != in.sum:
		return errChecksum, nil
	}
	return faultOf(vector.Scatter(dst, b)), nil
}
