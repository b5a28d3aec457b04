package rpc

import (
	"context"
	"errors"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

const (
	limitedCalls = 192
	largeSize    = 512 << 10
)

// stallTimeout leaves a peer that keeps the rules enough time on a busy machine.
func stallTimeout() time.Duration {
	if testenv.InVM() {
		return 6 * time.Second
	}
	return 1500 * time.Millisecond
}

// compressionBombs returns zeros that fit a chunk once they are compressed: 64 MiB in zstd,
// and 1 MiB in Snappy.
var compressionBombs = sync.OnceValue(func() map[Compression][]byte {
	var packed strings.Builder
	w, _ := zstd.NewWriter(&packed, zstd.WithWindowSize(chunkSize), zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest))
	zeros := make([]byte, 1<<20)
	for range 64 {
		_, _ = w.Write(zeros)
	}
	_ = w.Close()
	return map[Compression][]byte{Zstd: []byte(packed.String()), Snappy: s2.EncodeSnappy(nil, zeros)}
})

// A misdeed is what a client does to lose its connection, and the reason given.
type misdeed struct {
	name     string
	features uint8
	commit   func(p *rawPeer)
	reason   string
}

func serveLimited(t *testing.T, stall time.Duration) *service {
	cfg := ServerConfig{Config: readConfig(), MaxCalls: limitedCalls, MaxBytesInFlight: 2 << 20}
	cfg.StallTimeout = stall
	s := card.serve(t, &cfg)
	large := patterned(0, largeSize)
	s.HandleFunc("small", func(context.Context, []byte) ([]byte, error) { return large[:chunkSize], nil })
	s.HandleFunc("large", func(context.Context, []byte) ([]byte, error) { return large, nil })
	s.HandleBuffers("in place", func(context.Context, *Request) (Response, error) { return Response{Body: [][]byte{large}}, nil })
	s.HandleFunc("wait", func(ctx context.Context, _ []byte) ([]byte, error) {
		<-ctx.Done()
		return nil, nil
	})
	return s
}

// suffer commits the misdeed, and checks that the server lets go of all that the
// peer had.
func (m misdeed) suffer(t *testing.T, s *service) {
	p := s.rawConnect(t, m.features)
	session := s.session(t, p.c.LocalAddr())
	m.commit(p)
	select {
	case <-session.finished:
	case <-time.After(5 * stallTimeout()):
		t.Fatal("the peer kept its connection, or its calls")
	}
	if !strings.Contains(session.err.Message, m.reason) {
		t.Errorf("the peer was dropped because %q, want %q in it", session.err.Message, m.reason)
	}
	for buf := make([]byte, 64<<10); ; {
		if _, err := p.c.Read(buf); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the peer was not told")
		} else if err != nil {
			return
		}
	}
}

// boundAllocation fails t if the process allocates more than limit before check.
func boundAllocation(t *testing.T, limit uint64) (check func()) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	return func() {
		t.Helper()
		runtime.ReadMemStats(&after)
		if after.TotalAlloc-before.TotalAlloc > limit {
			t.Errorf("%d KiB were allocated, and the bound is %d", (after.TotalAlloc-before.TotalAlloc)>>10, limit>>10)
		}
	}
}

func liveHeap() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}

func TestHostileClientThatStalls(t *testing.T) {
	flood := func(method string, size int64) func(*rawPeer) {
		return func(p *rawPeer) {
			for id := range uint64(limitedCalls) {
				p.call(id, method, size)
			}
		}
	}
	misdeeds := []misdeed{
		{"never pulls", featureRead, flood("large", 0), "did not take"},
		{"never sends", 0, flood("echo", 1<<20), "did not send"},
		{"never reads large replies", 0, flood("large", 0), "StallTimeout"},
		{"never reads small replies", 0, flood("small", 0), "StallTimeout"},
		{"never reads what it pulls", featureRead, func(p *rawPeer) {
			p.call(1, "large", 0)
			p.expect(kindReply)
			p.send(kindPull, 0, 1, pullRequest{1, 0, largeSize, false}.encode())
		}, "StallTimeout"},
	}
	s := serveLimited(t, stallTimeout())
	good := card.fixedClient(t, s.address, readConfig())
	// Between them, they ask the server to hold 300 MiB. It may queue one small
	// reply for each call that it allows, in a buffer that is growing.
	bound := liveHeap() + 3*limitedCalls*chunkSize
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, m := range misdeeds {
		wg.Go(func() { t.Run(m.name, func(t *testing.T) { m.suffer(t, s) }) })
	}
	dropped := make(chan struct{})
	go func() {
		wg.Wait()
		close(dropped)
	}()
	for last := false; !last; {
		select {
		case <-dropped:
			last = true
		case <-time.After(stallTimeout() / 4):
		}
		mustEcho(t, good, 300<<10)
		if live := liveHeap(); live > bound {
			t.Errorf("the heap holds %d MiB, and the bound is %d", live>>20, bound>>20)
		}
	}
}

func TestHostileClientThatLies(t *testing.T) {
	call := func(flags frameFlags, m message) func(*rawPeer) {
		m.name = []byte("echo")
		return func(p *rawPeer) { p.write(rawMessage(kindCall, flags, 1, m)) }
	}
	pulled := func(answer func(p *rawPeer, tag uint64)) func(*rawPeer) {
		return func(p *rawPeer) {
			p.call(1, "echo", largeSize)
			answer(p, p.expectPull().tag)
		}
	}
	pull := func(req pullRequest) func(*rawPeer) {
		return func(p *rawPeer) {
			p.call(1, "large", 0)
			p.expect(kindReply)
			p.send(kindPull, 0, 1, req.encode())
		}
	}
	waiting := func(count uint64, body []byte) func(*rawPeer) {
		return func(p *rawPeer) {
			for id := range count {
				p.write(rawMessage(kindCall, 0, id, message{name: []byte("wait"), size: int64(len(body)), inline: body}))
			}
		}
	}
	bombs, full := compressionBombs(), make([]byte, chunkSize)
	misdeeds := []misdeed{
		{"passes MaxCalls", 0, waiting(limitedCalls+1, nil), "more calls"},
		{"reuses an id", 0, func(p *rawPeer) { p.call(1, "wait", 0); p.call(1, "wait", 0) }, "id of an open call"},
		{"frame of 4 GiB", 0, func(p *rawPeer) { p.write([]byte("\xff\xff\xff\xff\x01...........")) }, "a frame of"},
		{"unknown kind", 0, func(p *rawPeer) { p.send(200, 0, 1) }, "unexpected frame"},
		{"second hello", 0, func(p *rawPeer) { p.send(kindHello, 0, 0) }, "unexpected frame"},
		{"short message", 0, func(p *rawPeer) { p.send(kindCall, 0, 1, make([]byte, 31)) }, "short message"},
		{"header over the limit", 0, call(0, message{header: full}), "a header of"},
		{"broken metadata", 0, call(0, message{metadata: []byte{255, 255, 255, 255}}), "metadata"},
		{"negative size", 0, call(flagDeferred, message{size: -1}), "impossible size"},
		{"inline body of 1 GiB", 0, call(0, message{size: 1 << 30}), "impossible size"},
		{"body shorter than stated", 0, call(0, message{size: 9, inline: full[:8]}), "stated size"},
		{"body longer than stated", 0, call(0, message{size: 7, inline: full[:8]}), "stated size"},
		{"codec not agreed", 0, call(flagCompressed, message{size: chunkSize, inline: s2.EncodeSnappy(nil, full)}), "stated size"},
		{"snappy bomb", featureSnappy, call(flagCompressed, message{size: chunkSize, inline: bombs[Snappy]}), "stated size"},
		{"snappy length of 2 GiB", featureSnappy, call(flagCompressed, message{size: 9, inline: []byte{255, 255, 255, 255, 7}}), "stated size"},
		{"zstd bomb", featureZstd, call(flagCompressed, message{size: chunkSize, inline: bombs[Zstd]}), "stated size"},
		{"zstd bomb in a pull", featureZstd, pulled(func(p *rawPeer, tag uint64) {
			p.data(tag, chunk{size: chunkSize, compressed: true, bytes: bombs[Zstd]})
		}), "stated size"},
		{"more data than was pulled", 0, func(p *rawPeer) {
			p.call(1, "echo", chunkSize+1)
			tag := p.expectPull().tag
			p.data(tag, chunk{size: chunkSize, bytes: full})
			p.data(tag, chunk{size: 2, bytes: full[:2]})
		}, "more of a body"},
		{"larger offer than was pulled", featureRead, pulled(func(p *rawPeer, tag uint64) {
			p.send(kindExpose, 0, tag, offer{size: largeSize + 1}.encode())
		}), "more of a body"},
		{"offer with READ off", 0, pulled(func(p *rawPeer, tag uint64) {
			p.send(kindExpose, 0, tag, offer{size: largeSize}.encode())
		}), "more of a body"},
		{"more bytes than were pulled", 0, func(p *rawPeer) {
			p.call(1, "echo", chunkSize+1)
			p.send(kindBytes, 0, p.expectPull().tag, encodeCount(chunkSize+2))
		}, "more of a body"},
		{"too many bytes at once", 0, func(p *rawPeer) { p.send(kindBytes, 0, 1, encodeCount(maxBytes+1)) }, "invalid count"},
		{"pull beyond the end", featureRead, pull(pullRequest{offset: 1, size: largeSize}), "beyond the end"},
		{"pull at an offset that wraps", featureRead, pull(pullRequest{offset: 1<<63 - 1, size: 2}), "beyond the end"},
		{"pull of a negative size", featureRead, pull(pullRequest{size: -1}), "invalid pull"},
		{"release of nothing", featureRead, func(p *rawPeer) { p.send(kindRelease, 0, 1) }, "not exposed"},
	}
	s := serveLimited(t, testenv.Patience)
	good := card.fixedClient(t, s.address, readConfig())
	for _, m := range misdeeds {
		t.Run(m.name, func(t *testing.T) {
			defer boundAllocation(t, 24<<20)()
			m.suffer(t, s)
			mustEcho(t, good, 100)
		})
	}
	mustEcho(t, good, largeSize)
}

func TestHostileServer(t *testing.T) {
	reply := func(flags frameFlags, m message) func(*rawPeer, uint64) {
		return func(p *rawPeer, id uint64) { p.write(rawMessage(kindReply, flags, id, m)) }
	}
	cases := []struct {
		name   string
		answer func(p *rawPeer, id uint64)
		code   Code
		reason string
	}{
		{"never sends", reply(flagDeferred, message{size: largeSize}), Unavailable, "did not send"},
		{"answers another call", func(p *rawPeer, id uint64) {
			p.write(rawMessage(kindReply, 0, id+1, message{}))
		}, Unavailable, "not open"},
		{"body shorter than stated", reply(0, message{size: 9, inline: []byte("8 bytes.")}), Unavailable, "stated size"},
		{"zstd bomb", reply(flagCompressed, message{size: chunkSize, inline: compressionBombs()[Zstd]}), Unavailable, "stated size"},
	}
	cfg := ClientConfig{Config: readConfig(), Compression: Zstd}
	cfg.StallTimeout = stallTimeout()
	defer boundAllocation(t, 32<<20)()
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, tc := range cases {
		test := func(t *testing.T) {
			c, p := card.rawAccept(t, cfg, rawPreface(featureRead|featureZstd).opening())
			ctx := patient(t)
			returned := make(chan error, 1)
			go func() {
				_, err := c.CallBuffers(ctx, "put", Message{Body: [][]byte{patterned(0, largeSize)}}, [][]byte{make([]byte, largeSize)})
				returned <- err
			}()
			tc.answer(p, p.expect(kindCall).id)
			if err := await(t, returned); CodeOf(err) != tc.code {
				t.Errorf("the call gave %v, want %v", err, tc.code)
			}
			s := c.current.Load()
			await(t, s.closed)
			if !strings.Contains(s.err.Message, tc.reason) {
				t.Errorf("the server was dropped because %q, want %q in it", s.err.Message, tc.reason)
			}
		}
		wg.Go(func() { t.Run(tc.name, test) })
	}
}

func TestReplyDoesNotWaitForTheBodyBehindItsCall(t *testing.T) {
	s := fabric.serve(t, nil)
	s.markQuick("echo")
	p := s.rawConnect(t, 0)
	p.call(1, "echo-buffers", mib)
	begun := appendFrame(nil, kindBytes, 0, p.expectPull().tag, encodeCount(mib))
	p.write(append(rawMessage(kindCall, 0, 2, message{name: []byte("echo")}), begun...))
	if id := p.expect(kindReply).id; id != 2 {
		t.Errorf("call %d was answered", id)
	}
}

// The call and its end arrive together, so the server's own deadline is still far off.
func TestCallThatExpiredOnItsWayIsCancelled(t *testing.T) {
	s := fabric.serve(t, nil)
	g, p := s.gate("wait"), s.rawConnect(t, 0)
	p.write(appendFrame(rawMessage(kindCall, 0, 1, message{name: []byte("wait"), word: uint64(time.Hour)}), kindEnd, flagExpired, 1))
	await(t, await(t, g.entered).Done())
}

// The goroutine that wrote before may have taken the interruption that was meant for this one.
func TestBodyIsNotBegunAfterItsContextHasEnded(t *testing.T) {
	c := tcp.serve(t, nil).client(t, nil)
	mustEcho(t, c, 0)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	s := c.current.Load()
	s.out.awaitWritten()
	if n, err := s.out.sendBytes(ctx, 1, [][]byte{{1}}); n != 0 || err != nil {
		t.Errorf("it sent %d bytes, with %v", n, err)
	}
	mustEcho(t, c, 8)
}

// The READ costs the path, and the connection goes on.
func TestOfferWithAFalseKeyIsPulledAgain(t *testing.T) {
	p := serveLimited(t, testenv.Patience).rawConnect(t, featureRead)
	p.call(1, "echo", largeSize)
	p.send(kindExpose, 0, p.expectPull().tag, offer{addr: 4096, size: largeSize, epoch: p.path().Epoch()}.encode())
	if release, again := p.expect(kindRelease), p.expectPull(); release.flags != 0 || again.mayRead || again.size != largeSize {
		t.Errorf("the release has the flags %#x, and the next pull is %+v", release.flags, again)
	}
}

func TestClientThatNeverReleasesLosesOnlyItsPath(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"large", "in place"} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			s := serveLimited(t, stallTimeout())
			p := s.rawConnect(t, featureRead)
			path := p.path()
			p.call(1, method, 0)
			p.expect(kindReply)
			o := p.obtain(1, 0, largeSize)
			p.send(kindEnd, 0, 1)
			until(t, "the path has ended, and the reply is free", func() bool { return path.Err() != nil && s.Stats().Memory == 0 })
			p.send(kindRelease, 0, o.id)
			p.call(2, "echo", 0)
			p.expect(kindReply)
		})
	}
}
