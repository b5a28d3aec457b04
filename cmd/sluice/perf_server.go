package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/probe"
)

// A test is one connection. The client sends perfMagic, a mode and a 32-bit size,
// and the server answers with perfMagic and its deviceKind.
const (
	perfMagic   = "SLP2"
	modeEcho    = 'e' // the server answers each message with one as large
	modeSink    = 's' // the server reads to the end, and answers with a 64-bit count
	modeWaiting = 'w' // the server answers with a sentence on how it waits
	modeCheck   = 'c' // it is a control connection; see request
)

// These limit what a client can ask of a server, which holds one buffer for each client.
const (
	maxSize          = 16 << 20
	maxTime          = 30 * time.Second
	maxClients       = 16
	perfBuffer       = 256 << 10
	perfHelloTimeout = 10 * time.Second
	perfSlack        = 30 * time.Second
)

// maxWaitingText is how much of a server's sentence a client takes.
const maxWaitingText = 512

// A deviceKind says what is behind an RDMA address. If the two ends differ,
// the greater value describes the link.
type deviceKind byte

const (
	hardware deviceKind = iota
	unknown
	software
)

func (k deviceKind) String() string { return [...]string{"hardware", "unknown", "software"}[k] }

// deviceKinds returns a function that tells the kind of a local address.
func deviceKinds(ctx context.Context, h host) func(net.Addr) deviceKind {
	kinds, _ := within(ctx, 2*probe.Timeout, func(ctx context.Context) (map[netip.Addr]deviceKind, error) {
		provider, err := h.openRDMA()
		if err != nil {
			return nil, err
		}
		devices, err := probe.All(ctx, provider)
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
		if kind, ok := kinds[addrPort(a).Addr()]; ok {
			return kind
		}
		return unknown
	}
}

func perfServer(ctx context.Context, h host, e endpoint, log io.Writer) error {
	kindOf := deviceKinds(ctx, h)
	l, err := e.listen(ctx, log)
	if err != nil {
		return err
	}
	if way, err := h.waiting(); err == nil && e.only != conn.TCP {
		fmt.Fprintf(log, "waiting: %s\n", way)
	}
	return serve(ctx, l, maxClients, log, func(c *conn.Conn) error {
		defer context.AfterFunc(ctx, func() { reset(c) })()
		r := responder{h, addrPort(c.LocalAddr()).Addr(), l.(*conn.Listener).Stats().Transports}
		if err := serveTest(ctx, c, kindOf(c.LocalAddr()), r); err != nil && err != io.EOF {
			reset(c)
			return err
		}
		return c.Close()
	})
}

func serveTest(ctx context.Context, c *conn.Conn, kind deviceKind, r responder) error {
	_ = c.SetDeadline(time.Now().Add(perfHelloTimeout))
	var hello [len(perfMagic) + 5]byte
	if _, err := io.ReadFull(c, hello[:]); err != nil {
		return err
	}
	mode, size := hello[4], binary.LittleEndian.Uint32(hello[5:])
	if string(hello[:4]) != perfMagic || !slices.Contains([]byte{modeEcho, modeSink, modeWaiting, modeCheck}, mode) || size == 0 || size > maxSize {
		return errors.New("refused: not a request that this version of sluice perf makes")
	}
	_ = c.SetDeadline(time.Now().Add(maxTime + perfSlack))
	if _, err := c.Write(append([]byte(perfMagic), byte(kind))); err != nil {
		return err
	}
	switch mode {
	case modeCheck:
		return r.serve(ctx, c)
	case modeWaiting:
		way, _ := thisHost().waiting() // an invalid setting has failed the listen
		_, err := io.WriteString(c, way)
		return err
	case modeSink:
		return sink(c)
	}
	buf := make([]byte, perfBuffer)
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
func sink(c *conn.Conn) error {
	buf := make([]byte, perfBuffer)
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
