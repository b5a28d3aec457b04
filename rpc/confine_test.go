package rpc

import (
	"bytes"
	"context"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// The peer pulls the middle of a body, so that there are bytes on both sides of it.
const exposedBodySize, exposedOffset, exposedSize = 512 << 10, 100<<10 + 1, minInPlace + 20<<10

// exposeReply has a server expose part of a reply. end returns when the call has ended.
func exposeReply(t *testing.T, body []byte, inPlace bool) (p *rawPeer, o offer, end func()) {
	s := card.serve(t, &ServerConfig{Config: readConfig()})
	s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) { return body, nil })
	released := make(chan struct{})
	if inPlace {
		s.HandleBuffers("get", func(context.Context, *Request) (Response, error) {
			return Response{Body: [][]byte{body}, Release: func() { close(released) }}, nil
		})
	}
	p = s.rawConnect(t, featureRead)
	p.call(1, "get", 0)
	p.expect(kindReply)
	o = p.obtain(1, exposedOffset, exposedSize)
	return p, o, func() {
		p.send(kindRelease, flagRead, o.id)
		p.send(kindEnd, 0, 1)
		await(t, released)
	}
}

// exposeRequest is like exposeReply for a client and its request.
func exposeRequest(t *testing.T, body []byte, inPlace bool) (p *rawPeer, o offer, end func()) {
	ctx := patient(t)
	c, p := card.rawAccept(t, ClientConfig{Config: readConfig()}, rawPreface(featureRead).opening())
	var err error
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		if inPlace {
			_, err = c.CallBuffers(ctx, "put", Message{Body: [][]byte{body}}, nil)
		} else {
			_, err = c.Call(ctx, "put", body)
		}
	}()
	t.Cleanup(func() {
		_ = c.Close()
		await(t, returned)
	})
	id := p.expect(kindCall).id
	o = p.obtain(id, exposedOffset, exposedSize)
	return p, o, func() {
		p.send(kindRelease, flagRead, o.id)
		p.write(rawMessage(kindReply, 0, id, message{}))
		await(t, returned)
		must(t, err)
	}
}

func TestReadIsConfined(t *testing.T) {
	owners := []struct {
		name    string
		expose  func(*testing.T, []byte, bool) (*rawPeer, offer, func())
		alloc   func(*testing.T, int) []byte
		inPlace bool
	}{
		{"reply in the pool", exposeReply, pooledBuffer, true},
		{"registered request", exposeRequest, registeredBuffer, true},
		{"copied request", exposeRequest, heapBuffer, false},
	}
	attempts := []string{"before the range", "after the range", "across its end", "after the call"}
	if !readConfig().TrustPeers { // which is what gives this up
		attempts = append(attempts, "from another connection")
	}
	for _, owner := range owners {
		for _, attempt := range attempts {
			t.Run(owner.name+"/"+attempt, func(t *testing.T) {
				body := owner.alloc(t, exposedBodySize)
				fillPattern(0, body)
				p, o, end := owner.expose(t, body, owner.inPlace)
				if got, err := p.read(o.addr, o.key, o.size); err != nil || !holdsPattern(exposedOffset, got) {
					t.Fatalf("the offered range gave the wrong bytes: %v", err)
				}
				addr, size := o.addr, 64
				switch attempt {
				case "before the range":
					addr--
				case "after the range":
					addr += exposedSize
				case "across its end":
					addr += exposedSize - uint64(size) + 1
				case "after the call":
					end()
				case "from another connection":
					// All connections of this process are on one device, with one set of keys.
					s := card.serve(t, &ServerConfig{Config: readConfig()})
					p = s.rawConnect(t, featureRead)
				}
				got, err := p.read(addr, o.key, size)
				if err == nil || !bytes.Equal(got, make([]byte, size)) {
					t.Errorf("on %s, the READ gave %x and %v", testenv.Current().Name, got, err)
				}
			})
		}
	}
}
