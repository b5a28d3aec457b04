package rpc

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"
)

func (p *rawPeer) openStream(id uint64, method string) {
	p.write(rawMessage(kindCall, flagStream, id, message{name: []byte(method)}))
}

// streamLies break a stream's rules, from either end.
var streamLies = []misdeed{
	{"passes the window", 0, func(p *rawPeer) {
		for range streamWindow / chunkSize {
			p.write(rawMessage(kindMessage, 0, 1, message{size: chunkSize, inline: make([]byte, chunkSize)}))
		}
	}, "window"},
	{"defers a small message", 0, func(p *rawPeer) { p.write(rawMessage(kindMessage, flagDeferred, 1, message{})) }, "deferred a message"},
	{"message shorter than stated", 0, func(p *rawPeer) { p.write(rawMessage(kindMessage, 0, 1, message{size: 1})) }, "stated size"},
	{"credit for nothing", 0, func(p *rawPeer) { p.send(kindCredit, 0, 1, encodeCount(1)) }, "not sent"},
	{"short credit", 0, func(p *rawPeer) { p.send(kindCredit, 0, 1) }, "invalid count"},
	{"takes nothing", 0, func(p *rawPeer) { p.send(kindTaken, 0, 1) }, "not sent"},
}

func TestStreamHostileClient(t *testing.T) {
	s := fabric.serve(t, &ServerConfig{MaxStreams: 2})
	s.HandleStream("wait", func(ctx context.Context, _ *Stream) error {
		<-ctx.Done()
		return nil
	})
	for _, m := range append([]misdeed{
		{"passes MaxStreams", 0, func(p *rawPeer) { p.openStream(2, "wait"); p.openStream(3, "wait") }, "more streams"},
		{"opens with a body", 0, func(p *rawPeer) { p.write(rawMessage(kindCall, flagStream|flagDeferred, 2, message{size: mib})) }, "with a body"},
	}, streamLies...) {
		t.Run(m.name, func(t *testing.T) {
			misdeed{commit: func(p *rawPeer) { p.openStream(1, "wait"); m.commit(p) }, reason: m.reason}.suffer(t, s)
			if held := s.Stats().Memory; held != 0 {
				t.Errorf("%d bytes are still in use", held)
			}
		})
	}
}

func TestStreamHostileServer(t *testing.T) {
	for _, m := range streamLies {
		t.Run(m.name, func(t *testing.T) {
			c, p := fabric.rawAccept(t, ClientConfig{}, rawPreface(0).opening())
			st := openStream(patient(t), t, c, "s")
			m.commit(p)
			await(t, st.loans.Done())
			wantError(t, st.Send(nil), Unavailable, sent, m.reason)
		})
	}
}

// The client acknowledges large messages without reading its connection, so the server's
// announcements of them have nowhere to go.
func TestStreamClientThatAcknowledgesBlindly(t *testing.T) {
	t.Parallel()
	s := pipe().serve(t, &ServerConfig{Config: Config{StallTimeout: stallTimeout() / 3}})
	streams, ended := make(chan *Stream, 1), make(chan error, 1)
	msg := Message{make([]byte, kib), [][]byte{make([]byte, chunkSize+1)}}
	s.HandleStream("flood", func(_ context.Context, st *Stream) (err error) {
		streams <- st
		for n := 0; err == nil && n < 1000; n++ {
			err = st.SendBuffers(msg)
		}
		ended <- err
		return err
	})
	c := s.deaf(t)
	_, err := c.Write(rawMessage(kindCall, flagStream, 1, message{name: []byte("flood")}))
	must(t, err)
	st := await(t, streams)
	ack := appendFrame(appendFrame(nil, kindTaken, 0, 1), kindCredit, 0, 1, encodeCount(messageCost+kib))
	go func() {
		for n := int64(0); st.loans.Err() == nil && n < 1000; {
			if st.sent.Load() > n*(chunkSize+1) {
				_, _ = c.Write(ack) // which fails once the client is dropped
				n++
			} else {
				runtime.Gosched()
			}
		}
	}()
	wantError(t, await(t, ended), Unavailable, sent, "did not read its connection")
}

func TestStreamClientThatReadsNoCredits(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		ended := make(chan error, 1)
		s.HandleStream("sink", func(_ context.Context, st *Stream) error {
			// These stand for the credits of some gigabytes. One is being written, and one is queued.
			for range 2 {
				st.s.out.send(kindCredit, 0, st.id, make([]byte, answerQueueLimit))
				<-time.After(time.Second)
			}
			ended <- errors.Join(recvError(st), recvError(st))
			return nil
		})
		_, err := s.deaf(t).Write(append(rawMessage(kindCall, flagStream, 1, message{name: []byte("sink")}),
			rawMessage(kindMessage, 0, 1, message{size: chunkSize, inline: make([]byte, chunkSize)})...))
		must(t, err)
		wantError(t, <-ended, Unavailable, sent, "did not read its connection")
	})
}

func TestStreamClientThatIgnoresMaxBodySize(t *testing.T) {
	s := fabric.serve(t, &ServerConfig{Config: Config{MaxBodySize: 100}})
	ended := make(chan error, 1)
	s.HandleStream("sink", func(_ context.Context, st *Stream) error {
		_, err := st.RecvBuffers(vast(1))
		ended <- err
		return err
	})
	p := s.rawConnect(t, 0)
	p.openStream(1, "sink")
	p.write(rawMessage(kindMessage, 0, 1, message{size: 101, inline: make([]byte, 101)}))
	wantError(t, await(t, ended), ResourceExhausted, sent, "MaxBodySize is 100")
}

func TestStreamIDCanBeUsedAgain(t *testing.T) {
	s := fabric.serve(t, nil)
	s.HandleStream("echo-stream", echoStream)
	p := s.rawConnect(t, 0)
	for range 2 {
		p.openStream(1, "echo-stream")
		p.write(rawMessage(kindMessage, 0, 1, message{}))
		p.expect(kindMessage)
		p.send(kindCloseSend, 0, 1)
		p.expect(kindReply)
	}
}
