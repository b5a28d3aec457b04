package rpc

import "go.uber.org/atomic"

// Stats counts the work of a client or a server since it was made.
type Stats struct {
	// Calls counts calls and streams, and Errors those of them that failed.
	Calls, Errors uint64

	// The bytes of bodies, before compression, by the way that they went.
	SentByRead, SentByStream         uint64
	ReceivedByRead, ReceivedByStream uint64
	// SavedByCompression is how much less went out than SentByStream says.
	SavedByCompression uint64

	// ReadOff says why the latest connection cannot use RDMA READ, and what would
	// change that. It is empty if it can.
	ReadOff string
	// ReadFallbacks counts the ranges of bodies that were streamed although READ is on,
	// because their memory could not be registered at that moment, or the path ended.
	ReadFallbacks uint64

	// Connections is the number that are open now, and Memory the bytes that a server counts
	// for MaxMemory.
	Connections int
	Memory      int64
}

// counters must be the first field of its parent, and keep the 64-bit atomics first,
// which aligns them on 32-bit systems.
type counters struct {
	calls, errors                    atomic.Uint64
	sentByRead, sentByStream         atomic.Uint64
	receivedByRead, receivedByStream atomic.Uint64
	saved, fallbacks                 atomic.Uint64
	readOff                          atomic.String
	// latest is the newest session, while that lives. readOff is about it, or else about the last to
	// move a large body.
	latest atomic.Pointer[session]
}

func (c *counters) snapshot() Stats {
	if s := c.latest.Load(); s != nil {
		s.readPath() // its path may have changed since the last large body
	}
	return Stats{
		Calls: c.calls.Load(), Errors: c.errors.Load(),
		SentByRead: c.sentByRead.Load(), SentByStream: c.sentByStream.Load(),
		ReceivedByRead: c.receivedByRead.Load(), ReceivedByStream: c.receivedByStream.Load(),
		SavedByCompression: c.saved.Load(),
		ReadOff:            c.readOff.Load(), ReadFallbacks: c.fallbacks.Load(),
	}
}
