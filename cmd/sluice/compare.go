package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

const (
	// leastThreshold is the size up to which a body always goes with its call.
	leastThreshold = 64 << 10
	maxCompared    = 4 << 20
	// maxCompareTime keeps all the measurements within checkTimeout.
	maxCompareTime = time.Second
)

var comparedSizes = []int{128 << 10, 256 << 10, 512 << 10, 1 << 20, maxCompared}

// callRates are the bytes per second of calls with one size of body, made one at a time.
type callRates struct {
	Size int `json:"size"`
	// Plain is Client.Call, and Buffer is Client.CallBuffers on mempool's memory.
	Plain  ratePair `json:"plain"`
	Buffer ratePair `json:"buffer"`
}

type ratePair struct {
	Stream float64 `json:"stream_bytes_per_second"`
	// Read is zero if the bodies were streamed for lack of registered memory.
	Read float64 `json:"read_bytes_per_second"`
}

// compareConfig allows READ on any device, because only filler is exposed.
var compareConfig = rpc.Config{TrustPeers: true, ReadThreshold: leastThreshold, MaxBodySize: maxCompared}

// serveCalls serves the two connections of a comparison, until ctx ends.
func (r responder) serveCalls(ctx context.Context, control io.Writer) error {
	var lc conn.ListenConfig
	backend.Inject(&lc.Config, r.host.backend)
	l, err := lc.Listen(ctx, "rdma", netip.AddrPortFrom(r.addr, 0).String())
	if err != nil {
		return err
	}
	defer l.Close()
	server := rpc.NewServer(&rpc.ServerConfig{Config: compareConfig, MaxCalls: 2, MaxBytesInFlight: maxCompared})
	defer server.Close()
	server.HandleFunc("plain", func(context.Context, []byte) ([]byte, error) { return nil, nil })
	server.HandleBuffers("buffer", func(_ context.Context, req *rpc.Request) (rpc.Response, error) {
		buf, err := mempool.Get(int(req.Size))
		if err != nil {
			return rpc.Response{}, err
		}
		err = req.Pull(0, buf.Bytes()[:req.Size])
		return rpc.Response{}, errors.Join(err, buf.Release())
	})
	go func() { _ = server.Serve(&limitedListener{l, 2}) }() // its failure fails the calls
	if err := writeMessage(control, reply{Port: addrPort(l.Addr()).Port()}); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// A limitedListener gives only so many connections.
type limitedListener struct {
	net.Listener
	left int
}

func (l *limitedListener) Accept() (net.Conn, error) {
	if l.left == 0 {
		return nil, net.ErrClosed
	}
	l.left--
	return l.Listener.Accept()
}

// compare returns what it has measured even if it fails.
func (in *inspector) compare(ctx context.Context) (all []callRates, err error) {
	s, err := in.begin(ctx, request{Check: askCalls})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	streamer, err := in.dialCalls(ctx, s.server, -1)
	if err != nil {
		return nil, err
	}
	defer streamer.Close()
	reader, err := in.dialCalls(ctx, s.server, leastThreshold)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	for _, size := range comparedSizes {
		rates, err := in.compareSize(ctx, streamer, reader, size)
		if err != nil {
			return all, fmt.Errorf("%s: %w", sizeName(size), err)
		}
		all = append(all, rates)
	}
	return all, nil
}

func (in *inspector) dialCalls(ctx context.Context, server netip.AddrPort, threshold int64) (*rpc.Client, error) {
	dialer := conn.Dialer{Timeout: dialTimeout}
	backend.Inject(&dialer.Config, in.host.backend)
	if in.local.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(in.local, 0))
	}
	cfg := rpc.ClientConfig{Config: compareConfig, Dial: dialer.DialContext}
	cfg.ReadThreshold = threshold
	return rpc.Dial(ctx, "rdma", server.String(), &cfg)
}

func (in *inspector) compareSize(ctx context.Context, streamer, reader *rpc.Client, size int) (rates callRates, err error) {
	pooled, err := mempool.Get(size)
	if err != nil {
		return rates, err
	}
	defer func() { err = errors.Join(err, pooled.Release()) }()
	body := pattern(0, size)
	copy(pooled.Bytes(), body)
	rates.Size = size
	rates.Plain, err = in.bothWays(streamer, reader, size, func(c *rpc.Client) error {
		_, err := c.Call(ctx, "plain", body)
		return err
	})
	if err != nil {
		return rates, err
	}
	rates.Buffer, err = in.bothWays(streamer, reader, size, func(c *rpc.Client) error {
		_, err := c.CallBuffers(ctx, "buffer", rpc.Message{Body: [][]byte{pooled.Bytes()[:size]}}, nil)
		return err
	})
	return rates, err
}

func (in *inspector) bothWays(streamer, reader *rpc.Client, size int, call func(*rpc.Client) error) (rates ratePair, err error) {
	rates.Stream, _, err = in.rate(streamer, size, call)
	if err != nil {
		return rates, fmt.Errorf("streaming: %w", err)
	}
	rate, byRead, err := in.rate(reader, size, call)
	if err != nil {
		return rates, fmt.Errorf("by READ: %w", err)
	}
	if byRead {
		rates.Read = rate
	}
	return rates, nil
}

// rate leaves out a first call, which registers memory. byRead says that nine tenths
// of the bytes or more went that way.
func (in *inspector) rate(c *rpc.Client, size int, call func(*rpc.Client) error) (bytesPerSecond float64, byRead bool, err error) {
	if err := call(c); err != nil {
		return 0, false, err
	}
	streamedBefore, start, sent := c.Stats().SentByStream, time.Now(), uint64(0)
	for sent == 0 || time.Since(start) < min(in.duration, maxCompareTime) {
		if err := call(c); err != nil {
			return 0, false, err
		}
		sent += uint64(size)
	}
	return float64(sent) / time.Since(start).Seconds(), c.Stats().SentByStream-streamedBefore <= sent/10, nil
}

// threshold returns the size above which READ always won, -1 if it lost at the largest,
// or 0 if it never ran.
func threshold(all []callRates, form func(callRates) ratePair) int {
	best := 0
	for _, rates := range slices.Backward(all) {
		switch pair := form(rates); {
		case pair.Read == 0:
		case pair.Read > pair.Stream:
			best = leastThreshold
		case best == 0:
			return -1
		default:
			return rates.Size
		}
	}
	return best
}

// suggest fills in the thresholds, and describes them.
func (m *measurements) suggest() (status, string) {
	m.PlainThreshold = threshold(m.Calls, func(r callRates) ratePair { return r.Plain })
	m.BufferThreshold = threshold(m.Calls, func(r callRates) ratePair { return r.Buffer })
	if m.PlainThreshold == 0 && m.BufferThreshold == 0 {
		return warning, "no body went by READ; raise the memlock limit at both ends"
	}
	describe := func(threshold int) string {
		switch threshold {
		case 0:
			return "not known"
		case -1:
			return "-1 (READ off)"
		}
		return sizeName(threshold)
	}
	text := fmt.Sprintf("the fastest ReadThreshold is %s for plain calls, and %s for buffer calls", describe(m.PlainThreshold), describe(m.BufferThreshold))
	if m.Device != hardware.String() {
		text += "; that says nothing about a card"
	}
	return good, text
}
