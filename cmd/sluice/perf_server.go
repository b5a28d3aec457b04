package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/survey"
)

// A test is one connection. The client sends perfMagic, a mode and a 32-bit size,
// and the server answers with perfMagic and its deviceKind.
const (
	perfMagic = "SLP1"
	modeEcho  = 'e' // the server answers each message with one as large
	modeSink  = 's' // the server reads to the end, and answers with a 64-bit count
)

// What a client can take from a server, which holds one buffer for each.
const (
	maxSize     = 16 << 20
	maxTime     = 30 * time.Second
	maxClients  = 16
	perfBuffer  = 256 << 10
	perfGreetIn = 10 * time.Second
	perfSlack   = 30 * time.Second
)

// A deviceKind says what is behind an RDMA address. Of two ends, the greater counts.
type deviceKind byte

const (
	hardware deviceKind = iota
	unknown
	software
)

// deviceKinds returns a function that tells the kind of a local address.
func deviceKinds(ctx context.Context, h host) func(net.Addr) deviceKind {
	kinds, _ := within(ctx, 2*survey.Timeout, func(ctx context.Context) (map[netip.Addr]deviceKind, error) {
		provider, err := backend.RDMA(ctx)
		if err != nil {
			return nil, err
		}
		devices, err := survey.All(ctx, provider)
		kinds := map[netip.Addr]deviceKind{}
		for _, d := range devices {
			kind := hardware
			if d.Limits.KernelDriven {
				kind = software
			}
			for _, p := range d.Ports {
				for _, a := range h.addresses(p) {
					kinds[a.Addr()] = max(kinds[a.Addr()], kind)
				}
			}
		}
		return kinds, err
	})
	return func(a net.Addr) deviceKind {
		if kind, ok := kinds[a.(*net.TCPAddr).AddrPort().Addr().Unmap()]; ok {
			return kind
		}
		return unknown
	}
}

func perfServer(ctx context.Context, e endpoint, log io.Writer) error {
	kindOf := deviceKinds(ctx, thisHost())
	l, err := e.listen(ctx, log)
	if err != nil {
		return err
	}
	return serve(ctx, l, maxClients, log, func(c *conn.Conn) error {
		defer context.AfterFunc(ctx, func() { reset(c) })()
		if err := serveTest(c, kindOf(c.LocalAddr())); err != nil && err != io.EOF {
			reset(c)
			return err
		}
		return c.Close()
	})
}

func serveTest(c *conn.Conn, kind deviceKind) error {
	_ = c.SetDeadline(time.Now().Add(perfGreetIn))
	var request [len(perfMagic) + 5]byte
	if _, err := io.ReadFull(c, request[:]); err != nil {
		return err
	}
	mode, size := request[4], binary.LittleEndian.Uint32(request[5:])
	if string(request[:4]) != perfMagic || mode != modeEcho && mode != modeSink || size == 0 || size > maxSize {
		return errors.New("refused: not a request that sluice perf makes")
	}
	_ = c.SetDeadline(time.Now().Add(maxTime + perfSlack))
	if _, err := c.Write(append([]byte(perfMagic), byte(kind))); err != nil {
		return err
	}
	buf := make([]byte, perfBuffer)
	if mode == modeSink {
		return sink(c, buf)
	}
	for {
		for _, move := range [...]func([]byte) (int, error){c.Read, c.Write} {
			for left := int(size); left > 0; {
				n, err := move(buf[:min(left, len(buf))])
				if err != nil {
					return err
				}
				left -= n
			}
		}
	}
}

// sink reads into a buffer as an application would; io.Discard could skip the copy.
func sink(c *conn.Conn, buf []byte) error {
	for total := uint64(0); ; {
		n, err := c.Read(buf)
		total += uint64(n)
		if err == io.EOF {
			_, err = c.Write(binary.LittleEndian.AppendUint64(nil, total))
			return err
		} else if err != nil {
			return err
		}
	}
}
