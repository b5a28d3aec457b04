package rpc

import (
	"context"
	"testing"
	"testing/synctest"
)

func TestStreamMessageCountsWhileItIsPulled(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		p := s.streamPair(t.Context(), t, s.withholding(t, dataFrame, 0))
		must(t, p.client.Send(make([]byte, mib)))
		start(func() error { return recvError(p.server) })
		wantMemory(t, s, chunkSize, mib)
		p.cancel()
		wantMemory(t, s, 0, 0)
	})
}

func TestStreamCopiesOnlyWhatMaxMemoryHolds(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: mib}, func(t *testing.T, s *service) {
		p := s.streamPair(t.Context(), t, s.client(t, nil))
		sending := start(func() error { return sendPatterns(p.server, 100*kib, 2*mib) })
		wantMemory(t, s, 100*kib, 100*kib)
		if len(sending) > 0 {
			t.Error("Send has copied a message that is larger than MaxMemory")
		}
		must(t, recvPatterns(p.client, 100*kib, 2*mib))
		must(t, <-sending)
		wantMemory(t, s, 0, 0)
	})
}

func TestUnreadStreamsLeaveMostOfTheMemory(t *testing.T) {
	const limit = 16 * mib
	inBubble(t, ServerConfig{MaxMemory: limit}, func(t *testing.T, s *service) {
		message := make([]byte, 256*kib)
		s.HandleStream("watch", func(_ context.Context, st *Stream) (err error) {
			for err == nil {
				err = st.Send(message)
			}
			return err
		})
		for range 20 {
			_, err := s.client(t, nil).OpenStream(t.Context(), "watch")
			must(t, err)
			synctest.Wait()
		}
		wantMemory(t, s, limit/8, limit/4)
		mustEcho(t, s.client(t, nil), 4*mib)
	})
}

// Each stream's window alone would let it queue 256 KiB ahead of every reply.
func TestStreamsShareTheWritersQueue(t *testing.T) {
	const streams, size = 16, 16 * kib
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		queued := make(chan struct{}, streams*streamWindow/size)
		s.HandleStream("flood", func(_ context.Context, st *Stream) error {
			for st.Send(make([]byte, size)) == nil {
				queued <- struct{}{}
			}
			return nil
		})
		c := s.deaf(t)
		for id := range uint64(streams) {
			_, err := c.Write(rawMessage(kindCall, flagStream, id+1, message{name: []byte("flood")}))
			must(t, err)
			synctest.Wait()
		}
		if n := len(queued) * size; n == 0 || n > 2*bulkQueueLimit {
			t.Errorf("%d bytes of messages wait for the connection", n)
		}
	})
}

func TestStreamGivesUpTheRoomOfABurst(t *testing.T) {
	const streams = 16
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		c, burst := s.client(t, nil), repeated(2000, 0)
		before := heapWithoutPools()
		for range streams {
			p := s.streamPair(t.Context(), t, c)
			must(t, sendPatterns(p.client, burst...))
			synctest.Wait()
			must(t, recvPatterns(p.server, burst...))
		}
		if each := (heapWithoutPools() - before) / streams; each > 64*kib {
			t.Errorf("an idle stream holds %d bytes", each)
		}
	})
}
