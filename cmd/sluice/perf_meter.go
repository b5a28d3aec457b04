package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// A meter is the client's side of the tests.
type meter struct {
	duration time.Duration
	kindOf   func(net.Addr) deviceKind
	log      io.Writer
}

// A step is what the client does on one connection, to fill in a part of a result.
type step struct {
	mode byte
	run  func(c *conn.Conn, label string, r *perfResult) error
}

// perfDialer tries RDMA anywhere.
func perfDialer() conn.Dialer {
	var d conn.Dialer
	d.RDMANets = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
	return d
}

// findPaths returns each transport to measure, with its address. It goes on after a failure.
func findPaths(ctx context.Context, targets []endpoint) (paths []endpoint, failures error) {
	for _, e := range targets {
		if e.only == 0 {
			c, err := e.dial(ctx, perfDialer())
			if err != nil {
				failures = errors.Join(failures, err)
				continue
			}
			best := e
			best.only = c.Transport()
			_ = c.Close()
			if best.only == conn.TCP {
				failures = errors.Join(failures, fmt.Errorf("%s is reached only by %s", e.address, explain(c, e)))
			} else {
				paths = append(paths, best)
			}
			e.only = conn.TCP
		}
		paths = append(paths, e)
	}
	return paths, failures
}

// all returns what it has measured even if it fails. A path that fails is left out from then on.
func (m meter) all(ctx context.Context, paths []endpoint, sizes []int) (results []perfResult, failures error) {
	broken := map[endpoint]bool{}
	for _, size := range sizes {
		for _, e := range paths {
			if broken[e] {
				continue
			}
			switch r, err := m.measure(ctx, e, size); {
			case ctx.Err() != nil:
				return results, errors.New("interrupted")
			case err != nil:
				broken[e], failures = true, errors.Join(failures, fmt.Errorf("%s, %d bytes: %w", e.only, size, err))
			default:
				results = append(results, r)
			}
		}
	}
	return results, failures
}

func (m meter) measure(ctx context.Context, e endpoint, size int) (perfResult, error) {
	r := perfResult{Transport: e.only.String(), Size: size}
	steps := []step{{modeEcho, m.latency}, {modeSink, m.throughput}}
	if e.only != conn.TCP {
		steps = append(steps, step{modeWaiting, askWaiting})
	}
	for _, s := range steps {
		if err := m.test(ctx, e, s, &r); err != nil {
			return r, err
		}
	}
	return r, nil
}

// greet begins a test, and returns the kind of the server's device.
func greet(c *conn.Conn, mode byte, size int) (deviceKind, error) {
	if _, err := c.Write(binary.LittleEndian.AppendUint32(append([]byte(perfMagic), mode), uint32(size))); err != nil {
		return 0, err
	}
	var answer [len(perfMagic) + 1]byte
	if _, err := io.ReadFull(c, answer[:]); err != nil {
		return 0, fmt.Errorf("%w; check that \"sluice perf --listen\" runs there, is of this version and is not full", err)
	}
	if string(answer[:4]) != perfMagic || deviceKind(answer[4]) > software {
		return 0, errors.New("the server is not \"sluice perf --listen\"")
	}
	return deviceKind(answer[4]), nil
}

func (m meter) test(ctx context.Context, e endpoint, s step, r *perfResult) error {
	c, err := e.dial(ctx, perfDialer())
	if err != nil {
		return err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { reset(c) })()
	_ = c.SetDeadline(time.Now().Add(m.duration + perfSlack))
	kind, err := greet(c, s.mode, r.Size)
	if err != nil {
		return err
	}
	label := r.Transport
	if e.only == conn.RDMA {
		r.Device = max(kind, m.kindOf(c.LocalAddr())).String()
		label += " (" + r.Device + ")"
	}
	err = s.run(c, fmt.Sprintf("%s, %d bytes", label, r.Size), r)
	if info := c.Info(); err == nil && info.Switches > 0 {
		return fmt.Errorf("the connection changed its path, so the figures would be partly TCP's (%s: %s)", info.LastSwitch.Cause, info.LastSwitch.Detail)
	}
	r.Overflows += c.Stats().WindowStalls
	return err
}

func askWaiting(c *conn.Conn, _ string, r *perfResult) error {
	text, err := io.ReadAll(io.LimitReader(c, maxWaitingText))
	if err != nil {
		return err
	}
	r.ServerWaiting = printable(string(text))
	r.ClientWaiting, err = thisHost().waiting()
	return err
}

func (m meter) latency(c *conn.Conn, label string, r *perfResult) error {
	const maxSamples = 1 << 20
	buf, samples := make([]byte, r.Size), make([]time.Duration, 0, maxSamples)
	start, nextReport := time.Now(), time.Second
	for now := time.Duration(0); now < m.duration; {
		before := time.Since(start)
		if _, err := c.Write(buf); err != nil {
			return err
		}
		if _, err := io.ReadFull(c, buf); err != nil {
			return err
		}
		now = time.Since(start)
		r.RoundTrips++
		// Past the cap, keep a uniform sample of the whole run.
		if len(samples) < maxSamples {
			samples = append(samples, now-before)
		} else if i := rand.IntN(r.RoundTrips); i < maxSamples {
			samples[i] = now - before
		}
		if now >= min(nextReport, m.duration) {
			fmt.Fprintf(m.log, "%s: %d round trips in %.1f s\n", label, r.RoundTrips, now.Seconds())
			nextReport = now + time.Second
		}
	}
	slices.Sort(samples)
	r.P50, r.P99, r.P999 = permille(samples, 500), permille(samples, 990), permille(samples, 999)
	return nil
}

// permille returns the nearest-rank quantile of sorted, in nanoseconds.
func permille(sorted []time.Duration, p int) int64 {
	return sorted[(len(sorted)*p+999)/1000-1].Nanoseconds()
}

// throughput stops the clock when the server has read the last byte.
func (m meter) throughput(c *conn.Conn, label string, r *perfResult) error {
	buf, sent := make([]byte, r.Size), uint64(0)
	batch := max(1, min(16, 4096/r.Size)) // reading the clock costs about as much as a small write
	start, nextReport := time.Now(), time.Second
	for now := time.Duration(0); now < m.duration; now = time.Since(start) {
		if now >= nextReport {
			fmt.Fprintf(m.log, "%s: %.1f MB sent in %.1f s\n", label, float64(sent)/1e6, now.Seconds())
			nextReport = now + time.Second
		}
		for range batch {
			if _, err := c.Write(buf); err != nil {
				return err
			}
			sent += uint64(r.Size)
		}
	}
	if err := c.CloseWrite(); err != nil {
		return err
	}
	var received uint64
	if err := binary.Read(c, binary.LittleEndian, &received); err != nil {
		return err
	}
	if received != sent {
		return fmt.Errorf("the server counted %d bytes of the %d sent", received, sent)
	}
	r.BytesPerSecond = float64(sent) / time.Since(start).Seconds()
	fmt.Fprintf(m.log, "%s: %.1f MB/s\n", label, r.BytesPerSecond/1e6)
	return nil
}
