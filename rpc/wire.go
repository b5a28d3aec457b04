package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/sluice-rdma/sluice/internal/vector"
)

// This file has the layouts of docs/protocol.md, as pure functions of slices.

var le = binary.LittleEndian

const (
	magic       = "SLRP"
	version     = 2
	prefaceSize = 40
	// versionOffset is the same in every version, so that unlike peers can name each other's.
	versionOffset = 5
)

// These are what an end's settings and its connection allow.
const (
	featureRead = 1 << iota
	featureChecksum
	featureSnappy
	featureZstd
)

// A preface is the first thing that each end sends. Its limits are the sender's.
type preface struct {
	features                        uint8
	maxHeader, maxCalls, maxStreams int
	maxBody, readThreshold          int64
}

func (p preface) encode() []byte {
	b := append([]byte(magic), p.features, version, 0, 0)
	// Two line ends make a server of a text protocol answer, rather than wait.
	b = append(b, "\r\n\r\n"...)
	b = le.AppendUint32(b, uint32(p.maxHeader))
	b = le.AppendUint32(b, uint32(p.maxCalls))
	b = le.AppendUint32(b, uint32(p.maxStreams))
	b = le.AppendUint64(b, uint64(p.maxBody))
	return le.AppendUint64(b, uint64(p.readThreshold))
}

// opening returns an end's part of the handshake: p, and a hello whose payload is the parts.
func (p preface) opening(parts ...[]byte) []byte {
	return appendFrame(p.encode(), kindHello, 0, 0, parts...)
}

var errForeign = errors.New("the peer is not a Sluice RPC peer; check the address, and that both ends or neither use TLS")

// parsePreface returns a size of zero if b is only the start of one.
func parsePreface(b []byte) (p preface, size int, err error) {
	switch n := min(len(b), len(magic)); {
	case string(b[:n]) != magic[:n]:
		return p, 0, fmt.Errorf("%w (it sent %q)", errForeign, b[:min(len(b), 24)])
	case len(b) > versionOffset && b[versionOffset] != version:
		return p, 0, fmt.Errorf("the peer speaks version %d of Sluice RPC, and this program version %d; upgrade the older one", b[versionOffset], version)
	case len(b) < prefaceSize:
		return p, 0, nil
	}
	return preface{
		features:      b[4],
		maxHeader:     int(min(le.Uint32(b[12:]), maxHeaderLimit)),
		maxCalls:      int(min(le.Uint32(b[16:]), math.MaxInt32)),
		maxStreams:    int(min(le.Uint32(b[20:]), math.MaxInt32)),
		maxBody:       int64(min(le.Uint64(b[24:]), math.MaxInt64)),
		readThreshold: int64(min(le.Uint64(b[32:]), math.MaxInt64)),
	}, prefaceSize, nil
}

type frameKind uint8

const (
	kindCall frameKind = iota + 1
	kindReply
	// kindEnd cancels a call, or says that its reply has been pulled.
	kindEnd
	kindPull
	kindData
	kindExpose
	kindRelease
	kindGoAway
	// kindHello follows each preface. A client's holds its credentials. A server's is empty,
	// or says why it refuses the connection.
	kindHello
	kindMessage
	kindCredit
	// kindTaken says that the oldest deferred message of a stream has been pulled.
	kindTaken
	// kindCloseSend ends a client's messages. A server's withdraws its deferred ones, and says why.
	kindCloseSend
	// kindBytes has a count. That many bytes of a body follow the frame as they are, and then intactMark.
	kindBytes
)

// intactMark is zero instead if the sender's memory has failed in the middle of the bytes.
const intactMark = 1

type frameFlags uint16

const (
	// flagDeferred says that the body is to be pulled.
	flagDeferred frameFlags = 1 << iota
	flagCompressed
	// flagMayRead, in a pull, says that its target is ready for a READ.
	flagMayRead
	// flagNotRun, in a reply, says that no handler has seen the call.
	flagNotRun
	// flagRead, in a release, says that the range was read and not declined.
	flagRead
	// flagExpired, in an end, says that the call's deadline has passed.
	flagExpired
	// flagStream, in a call, opens a stream.
	flagStream
	// flagPushed says that a deferred body follows unasked.
	flagPushed
	// flagPrompt, in a reply, says that the method's next large request may be pushed.
	flagPrompt
	// flagFault, in a reply or in data, says that the sender's memory has failed.
	flagFault
)

const (
	frameHeaderSize = 16
	// chunkSize is the most body within a frame, and maxBytes the most that follows one. A small
	// call waits for no more than that.
	chunkSize = 64 << 10
	maxBytes  = 1 << 20
	// pieceSize is the most in one offer.
	pieceSize = 1 << 20
	// An end has at most maxExposures open on a connection. Offers can be more, since those of
	// a path that has ended no longer count.
	maxExposures = 8
	maxOffers    = 8 * maxExposures
	// pushTag is set in a call's id to name the pull that a pushed body stands for.
	pushTag = 1 << 63
	// messageSource is set in the id by which a stream's deferred message is pulled.
	messageSource = 1 << 63
	// maxCredentials fits the frame limit of any server.
	maxCredentials = 32 << 10
)

type frame struct {
	kind  frameKind
	flags frameFlags
	// id names a call, except in data, bytes and expose (a pull) and release (an exposure).
	id      uint64
	payload []byte
}

// appendFrame adds a frame whose payload is the parts, joined.
func appendFrame(b []byte, kind frameKind, flags frameFlags, id uint64, parts ...[]byte) []byte {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	b = appendFrameHeader(b, kind, flags, id, size)
	for _, part := range parts {
		b = append(b, part...)
	}
	return b
}

func appendFrameHeader(b []byte, kind frameKind, flags frameFlags, id uint64, size int) []byte {
	return le.AppendUint64(le.AppendUint64(b, uint64(size)|uint64(kind)<<32|uint64(flags)<<40), id)
}

// parse returns the size of the frame at the start of b. If that is more than len(b),
// the frame is incomplete.
//
// Frames and messages are parsed in place, because copying a struct that has just been
// written stalls the CPU for longer than parsing it takes.
func (f *frame) parse(b []byte, maxPayload int) (size int, err error) {
	if len(b) < frameHeaderSize {
		return frameHeaderSize, nil
	}
	n := le.Uint32(b)
	if n > uint32(maxPayload) {
		return 0, violation("it sent a frame of %d bytes, and the limit is %d", n, maxPayload)
	}
	size = frameHeaderSize + int(n)
	if size <= len(b) {
		f.kind, f.flags, f.id, f.payload = frameKind(b[4]), frameFlags(le.Uint16(b[5:])), le.Uint64(b[8:]), b[frameHeaderSize:size]
	}
	return size, nil
}

// A message is the payload of a call, a reply, or a stream's message.
type message struct {
	// word is a call's timeout in nanoseconds, a reply's code, or the id of a stream's deferred message.
	word uint64
	size int64
	// sum is the CRC32C of an inline body, if checksums are on.
	sum uint32
	// name is a call's method, or a reply's error message.
	name, metadata, header []byte
	inline                 []byte
}

const messageHeadSize = 32

func (m *message) headerSize() int { return len(m.name) + len(m.metadata) + len(m.header) }

// append adds a frame with the message, whose inline body is the buffers.
func (m *message) append(b []byte, kind frameKind, flags frameFlags, id uint64, inline [][]byte) []byte {
	b = appendFrameHeader(b, kind, flags, id, messageHeadSize+m.headerSize()+int(vector.Size(inline)))
	b = le.AppendUint64(le.AppendUint64(b, m.word), uint64(m.size))
	b = le.AppendUint64(b, uint64(m.sum)|uint64(len(m.name))<<32)
	b = le.AppendUint64(b, uint64(len(m.metadata))|uint64(len(m.header))<<32)
	b = append(append(append(b, m.name...), m.metadata...), m.header...)
	for _, part := range inline {
		b = append(b, part...)
	}
	return b
}

func (m *message) parse(f frame, maxHeader int) error {
	b := f.payload
	if len(b) < messageHeadSize {
		return violation("it sent a short message")
	}
	m.word, m.size, m.sum = le.Uint64(b), int64(le.Uint64(b[8:])), le.Uint32(b[16:])
	name, metadata, header := uint64(le.Uint32(b[20:])), uint64(le.Uint32(b[24:])), uint64(le.Uint32(b[28:]))
	b = b[messageHeadSize:]
	if name+metadata+header > uint64(min(len(b), maxHeader)) {
		return violation("it sent a header of %d bytes in a message of %d, and the limit is %d", name+metadata+header, len(b), maxHeader)
	}
	m.name, m.metadata, m.header, m.inline = b[:name], b[name:][:metadata], b[name+metadata:][:header], b[name+metadata+header:]
	if deferred := f.flags&flagDeferred != 0; m.size < 0 || deferred && len(m.inline) > 0 || !deferred && m.size > chunkSize {
		return violation("it sent a body with an impossible size")
	}
	return nil
}

func (m *message) parseInStream(f frame, maxHeader int) error {
	err := m.parse(f, min(maxHeader, maxMessageHeader))
	if err == nil && f.flags&flagDeferred != 0 && m.size <= chunkSize {
		err = violation("it deferred a message of only %d bytes", m.size)
	}
	return err
}

func encodeCount(n int) []byte { return le.AppendUint32(nil, uint32(n)) }

func parseCount(b []byte, most uint32) (int, error) {
	if len(b) < 4 || le.Uint32(b) > most {
		return 0, violation("it sent an invalid count of bytes")
	}
	return int(le.Uint32(b)), nil
}

func appendMetadata(b []byte, md Metadata) []byte {
	if md == nil { // even an empty range sets up an iterator
		return b
	}
	for key, value := range md {
		b = append(le.AppendUint32(b, uint32(len(key))), key...)
		b = append(le.AppendUint32(b, uint32(len(value))), value...)
	}
	return b
}

func parseMetadata(b []byte) (md Metadata, err error) {
	for len(b) > 0 {
		var pair [2]string
		for i := range pair {
			if len(b) < 4 || uint64(le.Uint32(b)) > uint64(len(b)-4) {
				return nil, violation("its metadata is cut short")
			}
			end := 4 + int(le.Uint32(b))
			pair[i], b = string(b[4:end]), b[end:]
		}
		if md == nil {
			md = Metadata{}
		}
		md[pair[0]] = pair[1]
	}
	return md, nil
}

// A pullRequest asks for a range of a deferred body, in place of any earlier one. So an empty
// range only stops the sender.
type pullRequest struct {
	tag          uint64
	offset, size int64
	mayRead      bool
}

func (p pullRequest) flags() frameFlags {
	if p.mayRead {
		return flagMayRead
	}
	return 0
}

func (p pullRequest) encode() []byte {
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(make([]byte, 0, 24), p.tag), uint64(p.offset)), uint64(p.size))
}

func parsePull(f frame) (pullRequest, error) {
	b := f.payload
	if len(b) < 24 || int64(le.Uint64(b[8:])|le.Uint64(b[16:])) < 0 {
		return pullRequest{}, violation("it sent an invalid pull")
	}
	return pullRequest{le.Uint64(b), int64(le.Uint64(b[8:])), int64(le.Uint64(b[16:])), f.flags&flagMayRead != 0}, nil
}

// A chunk is part of a body in the stream.
type chunk struct {
	size       int // once it is decoded
	sum        uint32
	compressed bool
	bytes      []byte
}

func (c chunk) flags() frameFlags {
	if c.compressed {
		return flagCompressed
	}
	return 0
}

func (c chunk) head() (b [8]byte) {
	le.PutUint32(b[0:], uint32(c.size))
	le.PutUint32(b[4:], c.sum)
	return b
}

func parseData(f frame) (chunk, error) {
	b := f.payload
	if f.flags&flagFault != 0 {
		return chunk{}, nil
	}
	if len(b) < 8 || le.Uint32(b) == 0 || le.Uint32(b) > chunkSize {
		return chunk{}, violation("it sent an invalid piece of a body")
	}
	return chunk{int(le.Uint32(b)), le.Uint32(b[4:]), f.flags&flagCompressed != 0, b[8:]}, nil
}

func (m *message) chunk(flags frameFlags) chunk {
	return chunk{int(m.size), m.sum, flags&flagCompressed != 0, m.inline}
}

// An offer is part of a body that the receiver may READ, and must release.
type offer struct {
	id, addr uint64
	key, sum uint32
	size     int
	// epoch names the fast path that key is for.
	epoch uint32
}

func (o offer) encode() []byte {
	b := le.AppendUint64(le.AppendUint64(make([]byte, 0, 32), o.id), o.addr)
	b = le.AppendUint32(le.AppendUint32(le.AppendUint32(b, o.key), uint32(o.size)), o.sum)
	return le.AppendUint32(b, o.epoch)
}

func parseOffer(b []byte) (offer, error) {
	if len(b) < 32 || le.Uint32(b[20:]) == 0 || le.Uint32(b[20:]) > pieceSize {
		return offer{}, violation("it made an invalid offer of a body")
	}
	return offer{
		id: le.Uint64(b), addr: le.Uint64(b[8:]), key: le.Uint32(b[16:]),
		size: int(le.Uint32(b[20:])), sum: le.Uint32(b[24:]), epoch: le.Uint32(b[28:]),
	}, nil
}
