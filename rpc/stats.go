package rpc

import "sync/atomic"

// Stats counts the work of a client or a server since it was made.
type Stats struct {
	Calls uint64

	// The bytes of bodies, before compression, by the way that they went.
	SentByRead, SentByStream         uint64
	ReceivedByRead, ReceivedByStream uint64
	// SavedByCompression is how much less went out than SentByStream says.
	SavedByCompression uint64

	// ReadOff says why the latest connection cannot use RDMA READ, and what would
	// change that. It is empty if it can.
	ReadOff string
	// ReadFallbacks counts the pieces of bodies that were streamed although READ
	// is on, because their memory could not be registered at that moment.
	ReadFallbacks uint64
}

type counters struct {
	calls                            atomic.Uint64
	sentByRead, sentByStream         atomic.Uint64
	receivedByRead, receivedByStream atomic.Uint64
	saved, fallbacks                 atomic.Uint64
	readOff                          atomic.Value // a string
}

func (c *counters) snapshot() Stats {
	readOff, _ := c.readOff.Load().(string)
	return Stats{
		Calls:      c.calls.Load(),
		SentByRead: c.sentByRead.Load(), SentByStream: c.sentByStream.Load(),
		ReceivedByRead: c.receivedByRead.Load(), ReceivedByStream: c.receivedByStream.Load(),
		SavedByCompression: c.saved.Load(),
		ReadOff:            readOff, ReadFallbacks: c.fallbacks.Load(),
	}
}
