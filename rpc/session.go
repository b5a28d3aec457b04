package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/vector"
)

// tickPeriod is how soon a connection that nobody reads is noticed, on either end.
const tickPeriod = 2 * time.Millisecond

// A session is what both ends of a connection have in common: frames, and the
// transfer of deferred bodies in both directions.
type session struct {
	// The first fields, and a session in its parent, are placed so that their 64-bit
	// atomics are aligned on 32-bit systems.

	// progress counts the parts of bodies that have moved.
	progress atomic.Uint64
	// lastMessage numbers the deferred messages of streams.
	lastMessage atomic.Uint64
	// delivered is the size of the largest plain body that has arrived.
	delivered atomic.Int64
	out       writer

	conn   net.Conn
	stream *stream.Conn // nil unless conn is a *conn.Conn
	// direct is nil unless a body can move between conn and the program's memory, which takes
	// reads and writes that can be interrupted.
	direct vector.Conn
	// hot reports whether input has lately arrived within a spin. It is nil if stream is.
	hot   func() bool
	cfg   *Config
	stats *counters
	// share is nil at a client.
	share *share

	// The goroutine with the reader role owns these. lastStream saves looking it up again, and
	// woke says that a goroutine has been made runnable since the last read.
	in         reader
	lastStream *Stream
	woke       bool

	// The handshake sets these.
	peer  preface
	codec codec
	// reads says that bodies may go by READ, while the connection has a path for that.
	reads bool

	// bulkTurn is a lock that is held to send one frame, so that streamed bodies interleave.
	// exposing has a token for each exposure.
	bulkTurn, exposing chan struct{}
	// tick runs on clock. Whoever sets the side's watching starts it.
	tick  coarse.Timer
	clock *coarse.Clock
	// life ends, and with it failed, when err is set. closed is closed when conn has been.
	life    context.Context
	endLife context.CancelFunc
	failed  <-chan struct{}
	closed  chan struct{}
	onFail  func()

	// mu guards the fields below, and those of the client's or server's side.
	mu      sync.Mutex
	err     *Error
	lastTag uint64
	sources map[uint64]*source
	pulls   map[uint64]*pull
	streams map[uint64]*Stream
	leases  map[uint64]*lease
}

func (s *session) init(c net.Conn, cfg *Config, stats *counters, clock *coarse.Clock, onFail func()) {
	s.conn, s.cfg, s.stats, s.clock, s.onFail = c, cfg, stats, clock, onFail
	if own, ok := c.(*conn.Conn); ok {
		s.stream = stream.Of(own)
		s.direct, s.hot = s.stream, s.stream.Polling
	} else {
		s.direct = vector.Of(c)
	}
	s.in.maxPayload = messageHeadSize + cfg.MaxHeaderSize + chunkSize
	s.out.s, s.out.drainFunc = s, s.out.drain
	s.life, s.endLife = context.WithCancel(context.Background())
	s.failed, s.closed = s.life.Done(), make(chan struct{})
	s.bulkTurn, s.exposing = make(chan struct{}, 1), make(chan struct{}, maxExposures)
	s.sources, s.pulls, s.leases = map[uint64]*source{}, map[uint64]*pull{}, map[uint64]*lease{}
}

// offer returns this end's preface, and why it cannot use READ if it cannot.
func (s *session) offer() (p preface, readOff string) {
	p = preface{maxHeader: s.cfg.MaxHeaderSize, maxBody: s.cfg.MaxBodySize, readThreshold: max(0, s.cfg.ReadThreshold)}
	readOff = s.whyNoRead()
	s.reads = readOff == ""
	if s.reads {
		p.features |= featureRead
	}
	if s.cfg.Checksum {
		p.features |= featureChecksum
	}
	return p, readOff
}

const readOffWrapped = "the connection is not a *conn.Conn; READ would bypass a wrapper such as TLS. To limit connections, set MaxConnections rather than wrap the listener"

// whyNoRead returns nothing if this end can use READ.
func (s *session) whyNoRead() string {
	switch _, plain := s.conn.(*net.TCPConn); {
	case s.cfg.ReadThreshold < 0:
		return "ReadThreshold is negative"
	case plain:
		return "the connection is package net's; use package conn, and do not set SLUICE_TRANSPORTS=off"
	case s.stream == nil:
		return readOffWrapped
	}
	return ""
}

// readPath returns the path on which a body can go by READ now, or nil. It keeps Stats.ReadOff up to date.
func (s *session) readPath() *rc.Path {
	if !s.reads {
		return nil
	}
	var why string
	current := s.stream.Path()
	p, onRDMA := current.(*rc.Path)
	switch {
	case current == nil:
		why = "the connection is on TCP now"
	case !onRDMA:
		why = "the connection is on shared memory, where the stream is faster"
	default:
		if err := p.CheckRemote(s.cfg.TrustPeers); err != nil {
			why, p = err.Error(), nil
		}
	}
	latest := s.stats.latest.Load()
	if (latest == s || latest == nil && s.life.Err() == nil) && s.stats.readOff.Load() != why {
		s.stats.readOff.Store(why)
	}
	return p
}

// readOpening reads the peer's preface, and returns the hello that follows it.
func (s *session) readOpening() (frame, error) {
	if err := s.readPreface(); err != nil {
		return frame{}, err
	}
	hello, err := s.in.await(s.conn.Read)
	switch {
	case err != nil:
		return hello, fmt.Errorf(`reading the handshake: %w; a client on the network "sluice" needs a server on that`, err)
	case hello.kind != kindHello:
		return hello, violation("it sent no hello after its preface")
	}
	return hello, nil
}

func (s *session) readPreface() error {
	for {
		p, size, err := parsePreface(s.in.buffered())
		if err != nil || size > 0 {
			s.peer, s.in.start = p, s.in.start+size
			return err
		}
		switch _, err := s.in.fill(s.conn.Read); {
		case errors.Is(err, syscall.ECONNREFUSED): // which has a better reason
			return err
		case err != nil:
			return fmt.Errorf("%w (it ended the handshake: %w)", errForeign, err)
		}
	}
}

// agree negotiates the features, once both prefaces are known.
func (s *session) agree(own preface, readOff string) {
	both := own.features & s.peer.features
	s.codec.checksum = (own.features|s.peer.features)&featureChecksum != 0
	if both&featureZstd != 0 {
		s.codec.compression = Zstd
	} else if both&featureSnappy != 0 {
		s.codec.compression = Snappy
	}
	if s.reads && both&featureRead == 0 {
		s.reads, readOff = false, "the peer has READ off; its own Stats say why"
	}
	s.stats.latest.Store(s)
	s.stats.readOff.Store(readOff)
	s.readPath()
	if s.life.Err() != nil { // and fail may have looked already
		s.stats.latest.CompareAndSwap(s, nil)
	}
	s.log(slog.LevelDebug, "rpc: connected", "read_off", s.stats.readOff.Load())
}

// boundHandshake fails the session unless the watch is stopped in time.
func (s *session) boundHandshake() *stallWatch {
	return watchStall(s.cfg.StallTimeout, noProgress, nil, func() {
		s.abort(fmt.Errorf("%w (it did not answer within %v)", errForeign, s.cfg.StallTimeout))
	})
}

// handleTransfer handles the frames that both ends can get.
func (s *session) handleTransfer(f frame) error {
	switch f.kind {
	case kindPull:
		return s.pullArrived(f)
	case kindData:
		return s.dataArrived(f)
	case kindBytes:
		return s.bytesArrived(f)
	case kindExpose:
		return s.offerArrived(f)
	case kindRelease:
		return s.releaseArrived(f)
	case kindMessage, kindCredit, kindTaken, kindCloseSend:
		return s.streamFrameArrived(f)
	}
	return violation("it sent an unexpected frame, of kind %d", f.kind)
}

// yieldToWoken lets the goroutines that the frames have woken run, before the next read spins.
func (s *session) yieldToWoken() {
	if s.woke && s.stream != nil && s.hot() {
		stream.GiveWay()
	}
	s.woke = false
}

// addStream needs mu.
func (s *session) addStream(st *Stream) {
	if s.streams == nil {
		s.streams = map[uint64]*Stream{}
	}
	s.streams[st.id] = st
}

// sendMessage sends a call, a reply or a stream's message, with its body unless that is deferred.
// With hold, it only queues it. It fails with the memory, and then sends nothing.
func (s *session) sendMessage(kind frameKind, flags frameFlags, id uint64, m *message, body [][]byte, hold bool) error {
	if flags&flagDeferred != 0 || m.size == 0 {
		return s.out.sendMessage(kind, flags, id, m, nil, hold)
	}
	if s.codec.isIdentity() {
		s.stats.sentByStream.Add(uint64(m.size))
		return s.out.sendMessage(kind, flags, id, m, body, hold)
	}
	buf := newScratch()
	defer buf.recycle()
	c, err := s.codec.encode(buf, body)
	if err != nil {
		return err
	}
	m.sum = c.sum
	s.countSent(c)
	return s.out.sendMessage(kind, flags|c.flags(), id, m, [][]byte{c.bytes}, hold)
}

// sendStatus sends a message that has none of the program's memory.
func (s *session) sendStatus(kind frameKind, flags frameFlags, id uint64, m message) {
	_ = s.out.sendMessage(kind, flags, id, &m, nil, false)
}

// copyInline returns the body that came within m, in a new slice. The other results are those of decodeInto.
func (s *session) copyInline(m *message, flags frameFlags) (body []byte, failure *Error, err error) {
	s.stats.receivedByStream.Add(uint64(m.size))
	if inline := m.inline; !s.codec.checksum && flags&flagCompressed == 0 && int64(len(inline)) == m.size {
		body = make([]byte, len(inline))
		copy(body, inline) // which the compiler joins with make, so that nothing is zeroed first
		return body, nil, nil
	}
	body = make([]byte, m.size)
	failure, err = s.codec.decodeInto([][]byte{body}, m.chunk(flags))
	return body, failure, err
}

func (s *session) countSent(c chunk) {
	s.stats.sentByStream.Add(uint64(c.size))
	if c.compressed {
		s.stats.saved.Add(uint64(c.size - len(c.bytes)))
	}
}

// writeFailed gives the read loop a second to fail the session first, because it
// still has to deliver the frames that arrived before the peer left.
func (s *session) writeFailed(err error) {
	select {
	case <-s.failed:
	case <-time.After(time.Second):
		s.fail(err)
	}
}

// abort is like fail, but resets the connection rather than wait for the peer.
func (s *session) abort(cause error) {
	if c, ok := s.conn.(interface{ SetLinger(int) error }); ok {
		_ = c.SetLinger(0)
	}
	s.fail(cause)
}

var errPeerClosed = fmt.Errorf("the peer closed the connection (%w)", io.ErrUnexpectedEOF)

// readFailed ends the session after an error of the read loop.
func (s *session) readFailed(err error) {
	if errors.Is(err, io.EOF) {
		err = errPeerClosed
	}
	s.abort(err)
}

// fail ends the session. It does not block.
func (s *session) fail(cause error) {
	s.mu.Lock()
	if s.err != nil {
		s.mu.Unlock()
		return
	}
	s.err = unavailable(cause)
	s.endLife()
	streams := s.streams
	s.streams = nil
	s.mu.Unlock()

	for _, st := range streams {
		st.lose(s.err)
	}
	s.stats.latest.CompareAndSwap(s, nil)
	s.onFail()
	go func() {
		defer close(s.closed)
		defer s.logEnd(cause)
		_ = s.conn.Close()
	}()
}

func (s *session) logEnd(cause error) {
	level, what := slog.LevelWarn, "rpc: connection dropped"
	if _, refused := cause.(refusal); refused { //nolint:errorlint // only the outermost counts
		what = "rpc: connection refused"
	} else if slices.ContainsFunc([]error{errPeerClosed, ErrServerClosed, errClientClosed.cause, errDraining.cause}, func(orderly error) bool { return errors.Is(cause, orderly) }) {
		level, what = slog.LevelDebug, "rpc: connection closed"
	}
	s.log(level, what, "error", cause)
}

func (s *session) log(level slog.Level, message string, args ...any) {
	if s.cfg.Logger != nil {
		s.cfg.Logger.Log(context.Background(), level, message, append([]any{"remote", s.conn.RemoteAddr()}, args...)...)
	}
}

// logPanic keeps the value of a panic, which may hold anything, from the peer.
func (s *session) logPanic(where string, value any) {
	if s.cfg.Logger == nil {
		log.Printf("rpc: panic in %s for %v: %v\n%s", where, s.conn.RemoteAddr(), value, debug.Stack())
	}
	s.log(slog.LevelError, "rpc: panic", "in", where, "value", value, "stack", string(debug.Stack()))
}
