package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
)

var (
	errDraining = unavailable(errors.New("the server is shutting down"))
	// watchClock notices a connection that nobody reads, on either end.
	watchClock = coarse.Every(2 * time.Millisecond)
)

// A clientSession is a client's end of one connection.
//
// One goroutine at a time has the reader's role. Usually that is the read loop.
// But while calls come one at a time and are answered within a spin, each caller
// reads its own reply, and no goroutine is woken at all.
type clientSession struct {
	session
	client *Client
	budget budget
	// greeted is closed after the handshake, and retired when calls are refused.
	greeted, retired chan struct{}
	retire           func()
	usable           atomic.Bool
	// woken counts the callers that have been given a reply and have not run since.
	// Only the goroutine with the reader's role adds to it or waits for it.
	woken sync.WaitGroup
	// batching says that the read loop is about to flush the writer.
	batching atomic.Bool

	// The session's mu guards these.
	slots             map[uint64]slot
	lastID, idleID    uint64
	reading, watching bool
	draining          bool
}

func newClientSession(c net.Conn, client *Client) *clientSession {
	s := &clientSession{
		client: client, slots: map[uint64]slot{}, reading: true,
		greeted: make(chan struct{}), retired: make(chan struct{}),
	}
	s.retire = sync.OnceFunc(func() { close(s.retired) })
	s.init(c, &client.cfg.Config, &client.stats, s.failCalls)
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
	close(s.greeted)
	s.readLoop()
}

func (s *clientSession) handshake() error {
	defer s.boundHandshake().Stop()
	own, readOff := s.offer()
	own.features |= map[Compression]uint32{Snappy: featureSnappy, Zstd: featureZstd}[s.client.cfg.Compression]
	if _, err := s.conn.Write(own.encode()); err != nil {
		return fmt.Errorf("sending the handshake: %w", err)
	}
	if err := s.readPreface(); err != nil {
		return err
	}
	if s.peer.maxCalls == 0 {
		return violation("it allows no calls")
	}
	s.agree(own, readOff)
	s.budget.maxCalls, s.budget.maxBytes = s.peer.maxCalls, s.peer.maxBytes
	return nil
}

func (s *clientSession) awaitHandshake(ctx context.Context) *Error {
	select {
	case <-s.greeted:
		return nil
	case <-s.failed:
		return s.err.unsent()
	case <-ctx.Done():
		err := interrupted(ctx).unsent()
		err.Message += " before the server's handshake came; it may not be a Sluice RPC server"
		return err
	}
}

// dispatch handles the frames that are buffered, and returns how many it did.
func (s *clientSession) dispatch() (n int, err error) {
	for ; ; n++ {
		f, ok, err := s.in.next()
		switch {
		case !ok:
			return n, err
		case f.kind == kindReply:
			err = s.replyArrived(f)
		case f.kind == kindGoAway:
			s.goAwayArrived()
		default:
			err = s.handleTransfer(f)
		}
		if err != nil {
			return n, err
		}
	}
}

func (s *clientSession) readLoop() {
	for read := s.conn.Read; ; {
		n, err := s.dispatch()
		if err == nil && n > 0 && s.stream != nil {
			brisk := s.stream.Brisk()
			if brisk && s.standDown() {
				return
			}
			if brisk || n > 1 {
				s.awaitWoken()
			}
		}
		if err == nil {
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

// sendCall leaves a small call to the read loop's flush, if one is coming.
func (s *clientSession) sendCall(flags frameFlags, id uint64, m *message) {
	hold := s.batching.Load()
	s.sendMessage(kindCall, flags, id, m, hold)
	// The flush may have come before the call was queued.
	if hold && (!s.batching.Load() || !s.out.hasRoom(batchSize)) {
		s.out.flush()
	}
}

// lead reads for as long as that needs no sleep, and then passes the role on.
func (s *clientSession) lead(c *call) {
	const fills = 4
	for range fills {
		n, err := s.in.fill(s.stream.ReadBriefly)
		if err == nil {
			_, err = s.dispatch()
		}
		if err != nil {
			s.readFailed(err)
			return
		}
		if n == 0 || len(c.answered) > 0 {
			break
		}
	}
	if !s.standDown() {
		go s.readLoop()
	}
}

// standDown gives up the reader's role, unless a call is open.
func (s *clientSession) standDown() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.slots) > 0 {
		return false
	}
	if s.reading = false; !s.watching {
		s.watching = true
		watchClock.Next(s)
	}
	return true
}

// Tick starts the read loop again once calls have stopped coming.
func (s *clientSession) Tick() {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.reading || s.err != nil:
		s.watching = false
	case s.idleID == s.lastID:
		s.watching, s.reading = false, true
		go s.readLoop()
	default:
		s.idleID = s.lastID
		watchClock.Next(s)
	}
}

// free ends a slot. The caller holds mu.
func (s *clientSession) free(id uint64, sl slot) {
	delete(s.slots, id)
	s.budget.give(sl.cost)
	s.closeIfDrained()
}

func (s *clientSession) goAwayArrived() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.draining {
		s.draining = true
		s.usable.Store(false)
		s.retire()
		s.closeIfDrained()
	}
}

func (s *clientSession) closeIfDrained() {
	if s.draining && len(s.slots) == 0 {
		go func() {
			s.out.awaitWritten()
			s.fail(errDraining.cause)
		}()
	}
}

func (s *clientSession) failCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.usable.Store(false)
	s.retire()
	for id, sl := range s.slots {
		if delete(s.slots, id); sl.call != nil {
			sl.call.err = s.err
			sl.call.answered <- struct{}{}
		}
	}
	go s.client.forget(s)
}
