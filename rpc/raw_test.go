package rpc

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// This file has a peer that speaks the wire by hand. The rest of the harness is in
// harness_test.go.

// A rawPeer speaks the wire one frame at a time, and keeps none of its rules.
type rawPeer struct {
	t  testing.TB
	c  *conn.Conn
	in reader
}

func rawPreface(features uint8) preface {
	return preface{features: features, maxHeader: 1 << 10, maxCalls: 16, maxStreams: 4, maxBody: 1 << 40}
}

// rawHandshake does the handshake, which is the same in both roles.
func rawHandshake(t testing.TB, c net.Conn, opening []byte) *rawPeer {
	t.Helper()
	p := &rawPeer{t: t, c: c.(*conn.Conn), in: reader{maxPayload: 1 << 20}}
	t.Cleanup(func() {
		_ = p.c.SetLinger(0)
		_ = c.Close()
	})
	must(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
	p.write(opening)
	for p.in.start == 0 {
		_, err := p.in.fill(c.Read)
		must(t, err)
		_, p.in.start, err = parsePreface(p.in.buffered())
		must(t, err)
	}
	p.expect(kindHello)
	return p
}

func (s *service) rawConnect(t testing.TB, features uint8) *rawPeer {
	t.Helper()
	return rawHandshake(t, s.on.connect(t, s.address), rawPreface(features).opening())
}

// deaf returns a connection to a service on a pipe that has done the handshake, and reads no more.
func (s *service) deaf(t testing.TB) net.Conn {
	t.Helper()
	c := s.on.connect(t, "")
	t.Cleanup(func() { _ = c.Close() })
	_, err := c.Write(rawPreface(0).opening())
	must(t, err)
	_, err = c.Read(make([]byte, prefaceSize+frameHeaderSize))
	must(t, err)
	return c
}

// rawAccept returns a real client, and the peer that plays its server.
func (on carrier) rawAccept(t testing.TB, cfg ClientConfig, opening []byte) (*Client, *rawPeer) {
	t.Helper()
	l := on.listener(t, on.anyPort)
	accepted := make(chan net.Conn, 1)
	go func() {
		if c, err := l.Accept(); err == nil {
			accepted <- c
		}
	}()
	client := NewClient(on.connect(t, l.Addr().String()), &cfg)
	t.Cleanup(func() { _ = client.Close() })
	return client, rawHandshake(t, await(t, accepted), opening)
}

// write ignores errors, because the other end may have dropped the peer already.
func (p *rawPeer) write(b []byte) { _, _ = p.c.Write(b) }

func (p *rawPeer) send(kind frameKind, flags frameFlags, id uint64, parts ...[]byte) {
	p.write(appendFrame(nil, kind, flags, id, parts...))
}

func rawMessage(kind frameKind, flags frameFlags, id uint64, m message) []byte {
	return m.append(nil, kind, flags, id, [][]byte{m.inline})
}

// call makes a call with no body, or with a deferred one.
func (p *rawPeer) call(id uint64, method string, size int64) {
	var flags frameFlags
	if size > 0 {
		flags = flagDeferred
	}
	p.write(rawMessage(kindCall, flags, id, message{name: []byte(method), size: size}))
}

func (p *rawPeer) data(tag uint64, c chunk) {
	head := c.head()
	p.send(kindData, c.flags(), tag, head[:], c.bytes)
}

func (p *rawPeer) expect(kind frameKind) frame {
	p.t.Helper()
	for {
		var f frame
		ok, err := p.in.next(&f)
		if ok && f.kind != kind {
			p.t.Fatalf("got a frame of kind %d, want %d: %.100q", f.kind, kind, f.payload)
		} else if ok {
			return f
		} else if err == nil {
			_, err = p.in.fill(p.c.Read)
		}
		must(p.t, err)
	}
}

func (p *rawPeer) expectPull() pullRequest {
	p.t.Helper()
	req, err := parsePull(p.expect(kindPull))
	must(p.t, err)
	return req
}

// obtain pulls a range of the body of call id, and returns the offer of it.
func (p *rawPeer) obtain(id uint64, offset int64, size int) offer {
	p.t.Helper()
	p.send(kindPull, flagMayRead, id, pullRequest{1, offset, int64(size), true}.encode())
	o, err := parseOffer(p.expect(kindExpose).payload)
	if err != nil || o.size != size {
		p.t.Fatalf("a pull of %d bytes got the offer %+v, and %v", size, o, err)
	}
	return o
}

// read issues a READ. It returns its target even if it fails.
func (p *rawPeer) read(addr uint64, key uint32, size int) ([]byte, error) {
	p.t.Helper()
	dst := make([]byte, size)
	return dst, p.path().Move(context.Background(), rc.Read, []rc.Piece{{Local: dst, Addr: addr, Key: key}})
}

func (p *rawPeer) path() *rc.Path {
	return stream.Of(p.c).Path().(*rc.Path)
}
