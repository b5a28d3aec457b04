package rpc

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// A session is what both ends of a connection have in common: frames, and the
// transfer of deferred bodies in both directions.
type session struct {
	conn   net.Conn
	stream *stream.Stream // nil unless conn is on one of Sluice's own transports
	cfg    *Config
	stats  *counters
	in     reader
	out    writer

	// The handshake sets these.
	peer   preface
	codec  codec
	direct *direct // nil if READ is off

	// bulkTurn makes bodies take turns, one chunk each.
	bulkTurn chan struct{}
	// progress counts the parts of bodies that have moved.
	progress atomic.Uint64
	// failed is closed when err is set, and closed when conn has been.
	failed, closed chan struct{}
	onFail         func()

	// mu guards the fields below, and those of the client's or server's side.
	mu        sync.Mutex
	err       *Error
	lastTag   uint64
	sources   map[uint64]*source
	pulls     map[uint64]*pull
	exposures map[uint64]*exposure
	// exposed also counts the exposures that are being made.
	exposed int
}

func (s *session) init(c net.Conn, cfg *Config, stats *counters, onFail func()) {
	s.conn, s.cfg, s.stats, s.onFail = c, cfg, stats, onFail
	if own, ok := c.(*conn.Conn); ok {
		s.stream = stream.Of(own)
	}
	s.in.maxPayload = messageHeadSize + cfg.MaxHeaderSize + chunkSize
	s.out.s, s.out.drainFunc = s, s.out.drain
	s.bulkTurn, s.failed, s.closed = make(chan struct{}, 1), make(chan struct{}), make(chan struct{})
	s.sources, s.pulls, s.exposures = map[uint64]*source{}, map[uint64]*pull{}, map[uint64]*exposure{}
}

// offer returns this end's preface, and why it cannot use READ if it cannot.
func (s *session) offer() (p preface, readOff string) {
	p = preface{oldest: version, newest: version, maxHeader: s.cfg.MaxHeaderSize, maxBody: s.cfg.MaxBodySize}
	if s.direct, readOff = newDirect(s); s.direct != nil {
		p.features |= featureRead
	}
	if s.cfg.Checksum {
		p.features |= featureChecksum
	}
	return p, readOff
}

func (s *session) readPreface() error {
	for {
		p, size, err := parsePreface(s.in.buffered())
		if err != nil || size > 0 {
			s.peer, s.in.start = p, s.in.start+size
			return err
		}
		if _, err := s.in.fill(s.conn.Read); err != nil {
			return fmt.Errorf("%w (it ended the handshake: %w)", errForeign, err)
		}
	}
}

// agree settles the features, once both prefaces are known.
func (s *session) agree(own preface, readOff string) {
	both := own.features & s.peer.features
	s.codec.checksum = (own.features|s.peer.features)&featureChecksum != 0
	if both&featureZstd != 0 {
		s.codec.compression = Zstd
	} else if both&featureSnappy != 0 {
		s.codec.compression = Snappy
	}
	if s.direct != nil && both&featureRead == 0 {
		s.direct, readOff = nil, "the peer has READ off; its own Stats say why"
	}
	s.stats.readOff.Store(readOff)
}

// boundHandshake fails the session unless the timer is stopped in time.
func (s *session) boundHandshake() *time.Timer {
	return time.AfterFunc(s.cfg.StallTimeout, func() {
		s.abort(fmt.Errorf("%w (it did not answer within %v)", errForeign, s.cfg.StallTimeout))
	})
}

// handleTransfer handles the frames that both ends can get. Unknown ones are ignored.
func (s *session) handleTransfer(f frame) error {
	switch f.kind {
	case kindPull:
		return s.pullArrived(f)
	case kindData:
		return s.dataArrived(f)
	case kindExpose:
		return s.offerArrived(f)
	case kindRelease:
		return s.releaseArrived(f)
	}
	return nil
}

// sendMessage sends a call or a reply. With hold, it only queues it.
func (s *session) sendMessage(kind frameKind, flags frameFlags, id uint64, m *message, hold bool) {
	head := m.head()
	if hold {
		s.out.add(kind, flags, id, head[:], m.name, m.metadata, m.header, m.inline)
	} else {
		s.out.send(kind, flags, id, head[:], m.name, m.metadata, m.header, m.inline)
	}
}

// An inlineBody holds the buffers that an encoded body may lie in.
type inlineBody struct{ joined, packed *scratch }

func (b inlineBody) recycle() {
	recycle(b.joined)
	recycle(b.packed)
}

// attach puts body into m if it is small, and otherwise marks it as deferred.
func (s *session) attach(m *message, body segments) (flags frameFlags, held inlineBody) {
	if m.size = body.size(); m.size > chunkSize {
		return flagDeferred, held
	}
	var c chunk
	c.bytes, held.joined = body.joined()
	c, held.packed = s.codec.encode(c.bytes)
	m.sum, m.inline = c.sum, c.bytes
	s.countSent(c)
	return c.flags(), held
}

func (s *session) countSent(c chunk) {
	s.stats.sentByStream.Add(uint64(c.size))
	if c.compressed {
		s.stats.saved.Add(uint64(c.size - len(c.bytes)))
	}
}

// writeFailed leaves the verdict to the read loop, which still has to hand out
// the frames that arrived before the peer left.
func (s *session) writeFailed(err error) {
	select {
	case <-s.failed:
	case <-time.After(time.Second):
		s.fail(err)
	}
}

// abort is fail for a peer that is at fault, and is not waited for.
func (s *session) abort(cause error) {
	if c, ok := s.conn.(interface{ SetLinger(int) error }); ok {
		_ = c.SetLinger(0)
	}
	s.fail(cause)
}

// readFailed ends the session after an error of the read loop.
func (s *session) readFailed(err error) {
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the peer closed the connection (%w)", io.ErrUnexpectedEOF)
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
	close(s.failed)
	exposures := s.exposures
	s.exposures = nil
	s.mu.Unlock()

	s.onFail()
	go func() {
		defer close(s.closed)
		// Without a window, only the end of the QP is sure to stop a READ in flight.
		if len(exposures) > 0 {
			s.stream.Abort(cause)
		}
		for _, e := range exposures {
			e.end()
		}
		_ = s.conn.Close()
	}()
}

// stallTimer drops the peer after a StallTimeout in which no body has moved.
// The returned function stops it.
func (s *session) stallTimer(what string) (stop func()) { return s.watchProgress(&s.progress, what) }

// watchProgress is like stallTimer, for any counter.
func (s *session) watchProgress(progress *atomic.Uint64, what string) (stop func()) {
	var (
		mu      sync.Mutex // guards timer and stopped
		timer   *time.Timer
		stopped bool
	)
	seen := progress.Load()
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(s.cfg.StallTimeout, func() {
		mu.Lock()
		defer mu.Unlock()
		if now := progress.Load(); now != seen && !stopped {
			seen = now
			timer.Reset(s.cfg.StallTimeout)
		} else if !stopped {
			go s.stalled(what)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}

func (s *session) stalled(what string) {
	err := fmt.Errorf("the peer did not %s within the StallTimeout of %v", what, s.cfg.StallTimeout)
	s.abort(err)
	if s.stream != nil {
		s.stream.Abort(err) // a Close that waits for the peer may be under way
	}
}
