//go:build linux

package netpollconn_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/cloudwego/netpoll"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

var seeds = flag.Uint64("seeds", 0, "how many seeds the differential tests run; zero means a few")

// A script makes seeded calls on c, whose peer is a plain stream, and returns what it saw.
type script func(t *testing.T, r *rand.Rand, c netpoll.Connection, peer net.Conn) []string

func compareWithNetpoll(t *testing.T, run script) {
	count := *seeds
	if count == 0 {
		count = uint64(scaled(24))
	}
	for seed := range count {
		play := func(c netpoll.Connection, peer net.Conn) []string {
			defer peer.Close()
			defer c.Close()
			return run(t, rand.New(rand.NewPCG(seed, 0)), c, peer)
		}
		want := play(netpollPair(t))
		for _, s := range stacks(t) {
			got := play(s.pair(t))
			for i := range max(len(got), len(want)) {
				if i >= min(len(got), len(want)) || got[i] != want[i] {
					t.Fatalf("seed %d on %s, from step %d:\n got %.300q\nwant %.300q", seed, s.name, i, got[i:], want[i:])
				}
			}
		}
	}
}

func netpollPair(t *testing.T) (netpoll.Connection, net.Conn) {
	l := must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	c := must[netpoll.Connection](t)(netpoll.DialConnection("tcp", l.Addr().String(), testenv.Patience))
	return c, must[net.Conn](t)(l.Accept())
}

func size(r *rand.Rand) int {
	return r.IntN([]int{2, 30, 3000, 20 << 10, scaled(300 << 10)}[r.IntN(5)])
}

// Under the race detector, making the bytes would take longer than sending them.
//
//go:norace
func random(r *rand.Rand, n int) []byte {
	b, source := make([]byte, n+7), rand.NewPCG(r.Uint64(), 0)
	for i := 0; i < n; i += 8 {
		binary.LittleEndian.PutUint64(b[i:], source.Uint64())
	}
	return b[:n:n]
}

func describe(call string, p []byte, err error) string {
	text := fmt.Sprintf("%s: %d bytes %08x, failed %v", call, len(p), crc32.ChecksumIEEE(p), err != nil)
	for _, kind := range []error{netpoll.ErrEOF, netpoll.ErrConnClosed, netpoll.ErrReadTimeout, netpoll.ErrWriteTimeout} {
		text += fmt.Sprint(" ", errors.Is(err, kind))
	}
	return text
}

// readOnce returns the bytes that must last until the reader's Release.
func readOnce(r *rand.Rand, from netpoll.Reader, n int) (call string, p []byte, err error) {
	switch r.IntN(7) {
	case 0:
		p, err = from.Peek(n)
		return "Peek", bytes.Clone(p), err // netpoll may reuse it at the next call
	case 1:
		return "Skip", nil, from.Skip(n)
	case 2:
		p, err = from.ReadBinary(n)
		return "ReadBinary", p, err
	case 3:
		s, err := from.ReadString(n)
		return "ReadString", []byte(s), err
	case 4:
		b, err := from.ReadByte()
		return "ReadByte", []byte{b}, err
	case 5:
		p, err = from.Until(byte(n))
		return "Until", p, err
	}
	p, err = from.Next(n)
	return "Next", p, err
}

func TestReaderMatchesNetpoll(t *testing.T) {
	compareWithNetpoll(t, func(t *testing.T, r *rand.Rand, c netpoll.Connection, peer net.Conn) (seen []string) {
		// Each slice is described only when it is about to end, so that reuse shows.
		var held []func()
		look := func() {
			for _, f := range held {
				f()
			}
			held = nil
		}
		in := c.Reader()
		_ = c.SetReadTimeout(time.Millisecond)
		_, err := in.Next(1)
		seen = append(seen, describe("before any input", nil, err))
		_ = c.SetReadTimeout(testenv.Patience)

		data, cuts := random(r, scaled(2<<20)), rand.New(rand.NewPCG(r.Uint64(), 0))
		go func() {
			defer peer.Close()
			for len(data) > 0 {
				n, err := peer.Write(data[:min(len(data), size(cuts))])
				data = data[n:]
				if err != nil {
					t.Error(err)
					return
				}
			}
		}()
		var parts []netpoll.Reader
		err = nil
		for err == nil {
			switch n := size(r); r.IntN(12) {
			case 0:
				look()
				err = in.Release()
			case 1:
				look()
				var part netpoll.Reader
				part, err = in.Slice(n)
				if err == nil {
					parts = append(parts, part)
				}
			default:
				call, p, callErr := readOnce(r, in, n)
				held, err = append(held, func() { seen = append(seen, describe(call, p, callErr)) }), callErr
			}
		}
		look()
		seen = append(seen, fmt.Sprint("left ", in.Len()))
		_, _ = in.Skip(in.Len()), in.Release()
		_ = c.Close()
		// Slices outlive their parent's Release and Close.
		for _, part := range parts {
			for range 3 {
				if part.Len() > 0 {
					seen = append(seen, describe(readOnce(r, part, 1+r.IntN(part.Len()+1))), fmt.Sprint(part.Len()))
				}
			}
			p, err := part.Next(part.Len())
			seen = append(seen, describe("the rest of a slice", p, err))
			_ = part.Release()
		}
		return seen
	})
}

func TestWriterMatchesNetpoll(t *testing.T) {
	compareWithNetpoll(t, func(t *testing.T, r *rand.Rand, c netpoll.Connection, peer net.Conn) (seen []string) {
		received := make(chan string)
		go func() {
			p, err := io.ReadAll(peer)
			received <- describe("received", p, err)
		}()
		out := c.Writer()
		for range 12 {
			// Slices are filled just before the Flush, as a length prefix would be.
			var unfilled [][]byte
			malloc := func(w netpoll.Writer, n int) {
				unfilled = append(unfilled, must[[]byte](t)(w.Malloc(n)))
			}
			for range r.IntN(8) {
				var err error
				switch n := size(r); r.IntN(7) {
				case 0:
					_, err = out.WriteBinary(random(r, n))
				case 1:
					_, err = out.WriteString(string(random(r, n)))
				case 2:
					err = out.WriteByte(byte(n))
				case 3:
					other := netpoll.NewLinkBuffer()
					malloc(other, 4)
					malloc(other, n+1)
					unfilled[len(unfilled)-1] = unfilled[len(unfilled)-1][:n]
					err = errors.Join(out.Append(other), out.MallocAck(out.MallocLen()-1))
				case 4:
					malloc(out, n+2)
					err = out.WriteDirect(random(r, size(r)), r.IntN(n+2))
				case 5:
					kept := 1 + r.IntN(n+1)
					malloc(out, n+1)
					unfilled[len(unfilled)-1] = unfilled[len(unfilled)-1][:kept]
					err = out.MallocAck(out.MallocLen() - (n + 1 - kept))
				default:
					malloc(out, n)
				}
				seen = append(seen, describe(fmt.Sprint("MallocLen ", out.MallocLen()), nil, err))
			}
			for _, p := range slices.Backward(unfilled) {
				copy(p, random(r, len(p)))
			}
			if r.IntN(3) == 0 {
				n, err := c.Write(random(r, size(r)))
				seen = append(seen, describe(fmt.Sprint("Write ", n), nil, err))
			} else {
				seen = append(seen, describe("Flush", nil, out.Flush()))
			}
		}
		seen = append(seen, describe("Close", nil, c.Close()), <-received, fmt.Sprint(c.IsActive()))
		_, err := c.Reader().Next(1)
		return append(seen, describe("Next after Close", nil, err), describe("Flush after Close", nil, out.Flush()), describe("Close again", nil, c.Close()))
	})
}
