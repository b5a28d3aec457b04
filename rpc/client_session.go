package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"go.uber.org/atomic"
)

var errDraining = unavailable(errors.New("the server is shutting down"))

// A clientSession is a client's end of one connection.
//
// One goroutine at a time has the reader role, and with it owns the session's in.
// Usually that is the read loop. But while calls come one at a time and are
// answered within a spin, each caller reads its own reply, and no goroutine is
// woken at all.
type clientSession struct {
	session // first, for the alignment of its 64-bit atomics

	client        *Client
	handshakeDone chan struct{}
	usable        atomic.Bool
	// woken counts the callers that have been given a reply and have not run since.
	// Only the goroutine with the reader role adds to it or waits for it.
	woken sync.WaitGroup
	// batching says that the read loop is about to flush the writer.
	batching atomic.Bool
	// readLoopFunc is readLoop, bound once, so that a call starts it without allocating.
	readLoopFunc func()

	// The session's mu guards the fields below.
	slots                    table[slot]
	callPlaces, streamPlaces places
	// pushes has the methods whose large requests the server wants pushed.
	pushes map[string]bool
	// lastID is the id of the newest call, and idleID what it was at the last Tick.
	lastID, idleID uint64
	// readerTaken says that a goroutine has the reader role, and watching that a Tick is due.
	readerTaken, watching bool
	// retired is why there are no more calls: the server is shutting down, or the session has failed.
	retired *Error
}

func newClientSession(c net.Conn, client *Client) *clientSession {
	s := &clientSession{
		client: client, pushes: map[string]bool{}, readerTaken: true,
		handshakeDone: make(chan struct{}),
	}
	s.callPlaces.setting, s.streamPlaces.setting = "the server's MaxCalls", "the server's MaxStreams"
	s.tick.Func, s.readLoopFunc = s.onTick, s.readLoop
	s.init(c, &client.cfg.Config, &client.stats, client.clock, s.failCalls)
	return s
}

func (s *clientSession) start() {
	if err := s.handshake(); err != nil {
		s.abort(err)
		return
	}
	s.mu.Lock()
	s.usable.Store(s.err == nil)
	s.mu.Unlock()
	close(s.handshakeDone)
	s.readLoop()
}

func (s *clientSession) handshake() error {
	timeout := s.boundHandshake()
	defer timeout.stop()
	own, readOff := s.offer()
	own.features |= map[Compression]uint8{Snappy: featureSnappy, Zstd: featureZstd}[s.client.cfg.Compression]
	if _, err := s.conn.Write(own.opening(appendMetadata(nil, s.client.cfg.Credentials))); err != nil {
		return fmt.Errorf("sending the handshake: %w", err)
	}
	switch hello, err := s.readOpening(); {
	case err != nil:
		return err
	case len(hello.payload) > 0:
		return s.refusalIn(hello)
	case s.peer.maxCalls == 0 || s.peer.maxStreams == 0:
		return violation("it allows no calls, or no streams")
	}
	s.agree(own, readOff)
	s.callPlaces.free, s.streamPlaces.free = s.peer.maxCalls, s.peer.maxStreams
	return nil
}

func (s *clientSession) refusalIn(hello frame) error {
	var m message
	if err := m.parse(hello, s.cfg.MaxHeaderSize); err != nil || m.word == 0 {
		return violation("it refused the connection with no reason")
	}
	return refusal{statusOf(&m, flagNotRun)}
}

// retire refuses calls from now on. The caller holds mu.
func (s *clientSession) retire(err *Error) {
	s.usable.Store(false)
	s.retired = err
	for _, p := range [...]*places{&s.callPlaces, &s.streamPlaces} {
		for p.waiting.Len() > 0 {
			oldest(&p.waiting).decide(&p.waiting, err)
		}
	}
}

func (s *clientSession) awaitHandshake(ctx context.Context) *Error {
	select {
	case <-s.handshakeDone:
		return nil
	case <-s.failed:
		return s.err.unsent()
	case <-ctx.Done():
		err := interrupted(ctx).unsent()
		err.Message += " before the server's handshake came; it may not be a Sluice RPC server"
		return err
	}
}

var errNeedsLoop = errors.New("the next frame is for the read loop")

// dispatch handles the frames that are buffered, and returns how many it did. A body's frames can
// make it wait, so a caller that reads for its own call leaves those, with errNeedsLoop.
func (s *clientSession) dispatch(own *call) (n int, err error) {
	for {
		var f frame
		ok, err := s.in.next(&f)
		switch {
		case !ok:
			return n, err
		case f.kind == kindReply:
			err = s.replyArrived(f, own)
		case own != nil && (f.kind == kindBytes || f.kind == kindData):
			s.in.start -= s.in.need
			return n, errNeedsLoop
		case f.kind == kindGoAway:
			s.goAwayArrived()
		default:
			err = s.handleTransfer(f)
		}
		if err != nil {
			return n, err
		}
		n++
	}
}

// readLoop reads until the session fails or it releases the reader role, which
// the caller has taken for it.
func (s *clientSession) readLoop() {
	read := s.conn.Read
	for {
		n, err := s.dispatch(nil)
		if err == nil && n > 0 && s.stream != nil {
			hot := s.hot()
			if hot {
				released := s.releaseReaderRole()
				if released {
					return
				}
			}
			if hot || n > 1 {
				s.awaitWoken()
			}
		}
		if err == nil {
			s.yieldToWoken()
			_, err = s.in.fill(read)
		}
		if err != nil {
			s.readFailed(err)
			return
		}
	}
}

// awaitWoken lets the callers run before the read loop spins, which would take a
// processor from them. The calls that they make meanwhile go out together.
func (s *clientSession) awaitWoken() {
	s.batching.Store(true)
	s.woken.Wait()
	s.batching.Store(false)
	s.out.flush()
}

// sendCall leaves a small call to the read loop's flush, if one is coming, and a large one to its source.
func (s *clientSession) sendCall(id uint64, c *call, m *message) error {
	if c.source != nil {
		s.mu.Lock()
		mayPush := s.pushes[c.method]
		s.mu.Unlock()
		return s.sendMessage(kindCall, c.source.open(id, mayPush), id, m, nil, true)
	}
	hold := s.batching.Load()
	err := s.sendMessage(kindCall, 0, id, m, c.request.Body, hold)
	// The flush may have come before the call was queued.
	if hold && (!s.batching.Load() || !s.out.hasRoom(batchSize)) {
		s.out.flush()
	}
	return err
}

// readOwnReply is run by a caller that has taken the reader role. It reads until
// c is answered or a read would sleep. Then it releases the role, or hands it to
// a new read loop if any call is still open.
func (s *clientSession) readOwnReply(c *call) {
	const fills = 4
	for range fills {
		n, err := s.in.fill(s.stream.ReadPolling)
		if err == nil {
			_, err = s.dispatch(c)
		}
		if err == errNeedsLoop { //nolint:errorlint // it is never wrapped
			go s.readLoopFunc()
			return
		}
		if err != nil {
			s.readFailed(err)
			return
		}
		if n == 0 || c.readByCaller {
			break
		}
	}
	released := s.releaseReaderRole()
	if !released {
		go s.readLoopFunc()
	}
}

// releaseReaderRole leaves the role for the next caller to take. It reports false,
// and the role stays with this goroutine, if an open call needs a reader.
func (s *clientSession) releaseReaderRole() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.slots.len > 0 {
		return false
	}
	s.readerTaken = false
	if !s.watching {
		s.watching = true
		s.tick.Start(s.clock)
	}
	return true
}

// onTick starts the read loop again once calls have stopped coming, so that an idle
// client still notices a shutdown or a lost connection.
func (s *clientSession) onTick() {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.readerTaken || s.err != nil:
		s.watching = false
	case s.idleID == s.lastID:
		s.watching, s.readerTaken = false, true
		go s.readLoop()
	default:
		s.idleID = s.lastID
		s.tick.Start(s.clock)
	}
}

// free ends a slot. The caller holds mu.
func (s *clientSession) free(id uint64, sl slot) {
	s.slots.remove(id)
	sl.places.give()
	s.closeIfDrained()
}

func (s *clientSession) goAwayArrived() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.retired == nil {
		s.retire(errDraining)
		s.closeIfDrained()
	}
}

func (s *clientSession) closeIfDrained() {
	if s.retired == errDraining && s.slots.len == 0 {
		go func() {
			s.out.awaitWritten()
			s.fail(errDraining.cause)
		}()
	}
}

func (s *clientSession) failCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retire(s.err)
	for sl := range s.slots.values {
		if sl.call != nil {
			sl.call.err = s.err
			sl.call.answered <- struct{}{}
		}
	}
	s.slots = table[slot]{}
	go s.client.forget(s)
}
