package rpc

import (
	"bytes"
	"context"
	"io"
	"maps"
	"net"
	"testing"
)

func FuzzPreface(f *testing.F) {
	f.Add(rawPreface(featureRead).opening())
	f.Add([]byte("SLRP\xff"))
	f.Add([]byte("HTTP/1.1 400 Bad Request"))
	f.Fuzz(func(t *testing.T, b []byte) {
		p, size, err := parsePreface(b)
		if err != nil || size == 0 {
			return
		}
		if size != prefaceSize || size > len(b) || p.maxHeader > maxHeaderLimit || min(int64(p.maxHeader), int64(p.maxCalls), p.maxBody, p.readThreshold) < 0 {
			t.Fatalf("accepted %+v of %d bytes", p, size)
		}
		if again, _, err := parsePreface(p.encode()); err != nil || again != p {
			t.Fatalf("%+v came back as %+v, %v", p, again, err)
		}
		if _, n, err := parsePreface(b[:size-1]); n != 0 || err != nil {
			t.Fatalf("its start gave %d, %v", n, err)
		}
	})
}

func FuzzFrame(f *testing.F) {
	const limit = 100
	f.Add(appendFrame(nil, kindData, flagCompressed, 7, []byte("payload")))
	f.Add(bytes.Repeat([]byte{255}, frameHeaderSize))
	f.Fuzz(func(t *testing.T, b []byte) {
		var fr frame
		size, err := fr.parse(b, limit)
		if err == nil && (size < frameHeaderSize || size > frameHeaderSize+limit) {
			t.Fatalf("accepted a size of %d", size)
		}
		if err != nil || size > len(b) {
			return
		}
		again := appendFrame(nil, fr.kind, fr.flags, fr.id, fr.payload)
		again[7] = b[7]
		if !bytes.Equal(again, b[:size]) {
			t.Fatalf("came back as %x", again)
		}
	})
}

func FuzzMessage(f *testing.F) {
	const limit = 64
	f.Add(byte(0), rawMessage(0, 0, 0, message{size: 1, name: []byte("n"), header: []byte("h"), inline: []byte("b")})[frameHeaderSize:])
	f.Add(byte(flagDeferred), rawMessage(0, 0, 0, message{size: 1 << 40})[frameHeaderSize:])
	f.Add(byte(0), bytes.Repeat([]byte{255}, messageHeadSize))
	f.Fuzz(func(t *testing.T, flags byte, b []byte) {
		var m message
		err := m.parse(frame{flags: frameFlags(flags), payload: b}, limit)
		if err != nil {
			return
		}
		if m.headerSize() > limit || m.size < 0 || frameFlags(flags)&flagDeferred == 0 && m.size > chunkSize {
			t.Fatalf("accepted %+v", m)
		}
		if again := rawMessage(0, 0, 0, m)[frameHeaderSize:]; !bytes.Equal(again, b) {
			t.Fatalf("came back as %x", again)
		}
	})
}

func FuzzCredit(f *testing.F) {
	f.Add(encodeCount(streamWindow))
	f.Add([]byte{255, 255, 255, 255})
	f.Fuzz(func(t *testing.T, b []byte) {
		n, err := parseCount(b, streamWindow)
		if err == nil && (n < 0 || n > streamWindow || !bytes.HasPrefix(b, encodeCount(n))) {
			t.Fatalf("accepted %d", n)
		}
	})
}

// FuzzServerSession gives a server all that follows a client's preface. It must let go of
// everything once the client has left.
func FuzzServerSession(f *testing.F) {
	hello := appendFrame(nil, kindHello, 0, 0)
	open := rawMessage(kindCall, flagStream, 1, message{name: []byte("s")})
	small := rawMessage(kindMessage, 0, 1, message{size: 1, inline: []byte("b")})
	large := rawMessage(kindMessage, flagDeferred, 1, message{word: 1, size: 1 << 29})
	for _, last := range []frameKind{kindCredit, kindTaken, kindCloseSend, kindEnd} {
		f.Add(appendFrame(bytes.Join([][]byte{hello, open, small, large}, nil), last, 0, 1, encodeCount(0)))
	}
	pushed := rawMessage(kindCall, flagDeferred|flagPushed, 2, message{name: []byte("c"), size: chunkSize + 1})
	f.Add(append(appendFrame(append(bytes.Clone(hello), pushed...), kindBytes, 0, 2|pushTag, encodeCount(2)), "ab\x01"...))
	f.Add(append(appendFrame(nil, kindHello, 0, 0, appendMetadata(nil, Metadata{"k": "v"})), open...))
	f.Fuzz(func(t *testing.T, b []byte) {
		s := NewServer(nil)
		s.HandleFunc("c", echo)
		s.HandleStream("s", func(ctx context.Context, st *Stream) error {
			_ = st.Send(make([]byte, chunkSize+1)) // the input may have ended the stream
			return echoStream(ctx, st)
		})
		own, peer := net.Pipe()
		s.adopt(own)
		go io.Copy(io.Discard, peer) //nolint:errcheck // it ends with the pipe
		_, _ = peer.Write(append(rawPreface(0).encode(), b...))
		must(t, peer.Close())
		must(t, s.Shutdown(patient(t)))
		until(t, "no memory is in use", func() bool { return s.Stats().Memory == 0 })
	})
}

// FuzzClientSession gives a client with an open stream all that follows a server's hello.
func FuzzClientSession(f *testing.F) {
	small := rawMessage(kindMessage, 0, 1, message{size: 1, inline: []byte("b")})
	large := rawMessage(kindMessage, flagDeferred, 1, message{word: 1, size: 1 << 29})
	for _, last := range []frameKind{kindCredit, kindTaken, kindCloseSend, kindGoAway} {
		f.Add(appendFrame(append(bytes.Clone(small), large...), last, 0, 1, encodeCount(messageCost)))
	}
	f.Add(append(bytes.Clone(large), rawMessage(kindReply, flagDeferred, 1, message{})...))
	f.Fuzz(func(t *testing.T, b []byte) {
		own, peer := net.Pipe()
		c := NewClient(own, nil)
		defer c.Close()
		go io.Copy(io.Discard, peer) //nolint:errcheck // it ends with the pipe
		_, err := peer.Write(rawPreface(0).opening())
		must(t, err)
		st := openStream(context.Background(), t, c, "s")
		must(t, st.Send(make([]byte, chunkSize+1)))
		ended := start(func() error {
			for {
				if err := recvError(st); err != nil {
					return err
				}
			}
		})
		_, _ = peer.Write(b) // the client may drop the peer
		must(t, peer.Close())
		_ = await(t, ended) // any end will do
	})
}

func FuzzMetadata(f *testing.F) {
	f.Add(appendMetadata(nil, Metadata{"key": "value", "": ""}))
	f.Add([]byte{255, 255, 255, 255, 0})
	f.Fuzz(func(t *testing.T, b []byte) {
		md, err := parseMetadata(b)
		if err != nil {
			return
		}
		encoded := appendMetadata(nil, md)
		if again, err := parseMetadata(encoded); err != nil || len(encoded) > len(b) || !maps.Equal(again, md) {
			t.Fatalf("%q came back as %q, %v", md, again, err)
		}
	})
}

func FuzzPull(f *testing.F) {
	f.Add(pullRequest{1, 1 << 40, pieceSize, false}.encode())
	f.Add(pullRequest{1, -1, 1, false}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		p, err := parsePull(frame{payload: b})
		if err == nil && (p.offset < 0 || p.size < 0 || !bytes.HasPrefix(b, p.encode())) {
			t.Fatalf("accepted %+v", p)
		}
	})
}

func FuzzOffer(f *testing.F) {
	f.Add(offer{1, 2, 3, 4, pieceSize, 5}.encode())
	f.Add(offer{size: pieceSize + 1}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		o, err := parseOffer(b)
		if err == nil && (o.size <= 0 || o.size > pieceSize || !bytes.HasPrefix(b, o.encode())) {
			t.Fatalf("accepted %+v", o)
		}
	})
}

func FuzzData(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00sum.b"))
	f.Add([]byte("\x01\x00\x01\x00sum."))
	f.Fuzz(func(t *testing.T, b []byte) {
		c, err := parseData(frame{payload: b})
		if head := c.head(); err == nil && (c.size <= 0 || c.size > chunkSize || !bytes.Equal(append(head[:], c.bytes...), b)) {
			t.Fatalf("accepted %+v", c)
		}
	})
}

// FuzzDecode takes b first as what a peer sent, and then as a body to send.
func FuzzDecode(f *testing.F) {
	text := bytes.Repeat([]byte("sluice "), 100)
	for _, compression := range []Compression{NoCompression, Snappy, Zstd} {
		c, _ := codec{compression: compression}.encode(new(scratch), [][]byte{text})
		for _, size := range []uint32{0, 699, 700, 701} {
			f.Add(byte(compression), c.compressed, size, c.bytes)
		}
		f.Add(byte(compression), true, uint32(chunkSize), text)
	}
	f.Fuzz(func(t *testing.T, compression byte, compressed bool, stated uint32, b []byte) {
		c, size := codec{Compression(compression % 3), true}, int(stated%(chunkSize+1))
		const guard = 64
		mem := patterned(0, size+guard)
		failure, err := c.decodeInto([][]byte{mem}, chunk{size: size, compressed: compressed, bytes: b})
		intact := failure == nil && err == nil
		if !holdsPattern(int64(size), mem[size:]) || intact && c.sum(mem[:size]) != 0 {
			t.Fatalf("it wrote beyond the stated size, or passed a wrong checksum: %v", err)
		}

		b = b[:min(len(b), chunkSize)]
		encoded, err := c.encode(new(scratch), [][]byte{b})
		must(t, err)
		got := make([]byte, len(b))
		if failure, err := c.decodeInto([][]byte{got[:len(b)/2], got[len(b)/2:]}, encoded); failure != nil || err != nil || !bytes.Equal(got, b) {
			t.Fatalf("came back as %x, %v", got, err)
		}
	})
}
