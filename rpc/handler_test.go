package rpc

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log"
	"runtime"
	"strings"
	"testing"
)

// A logLines is a log's output.
type logLines chan string

func (l logLines) Write(b []byte) (int, error) {
	l <- string(b)
	return len(b), nil
}

func captureLog(t *testing.T) logLines {
	lines, old := make(logLines, 100), log.Writer()
	log.SetOutput(lines)
	t.Cleanup(func() { log.SetOutput(old) })
	return lines
}

func TestMisbehavingHandlerAffectsOnlyItsCall(t *testing.T) {
	lines := captureLog(t)
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c := s.client(t, nil)
		for _, quick := range []bool{false, true} {
			blocked, unblock := make(chan struct{}), make(chan struct{})
			s.HandleFunc("moody", func(_ context.Context, req []byte) ([]byte, error) {
				switch string(req) {
				case "panic":
					panic("out of mood")
				case "exit":
					runtime.Goexit()
				case "block":
					close(blocked)
					<-unblock
				case "large":
					return make([]byte, 300*kib), nil
				}
				return req, nil
			})
			call := func(mood string) <-chan error {
				if quick {
					s.markQuick("moody")
				}
				return startCall(patient(t), c, "moody", []byte(mood))
			}
			stuck := call("block")
			await(t, blocked)
			must(t, roundTrip(patient(t), c, "echo", nil))
			if s.isQuick("moody") {
				t.Error("while one call blocks, the next would hold up the connection too")
			}
			err := await(t, call("panic"))
			wantError(t, err, Internal, sent, "panicked")
			if strings.Contains(err.Error(), "out of mood") {
				t.Errorf("the panic's value reached the caller: %v", err)
			}
			if line := await(t, lines); !strings.Contains(line, "out of mood") || !strings.Contains(line, "handler_test.go") {
				t.Errorf("the log has %q", line)
			}
			wantError(t, await(t, call("exit")), Internal, sent, "ended its goroutine")
			if err := await(t, call("large")); !errors.Is(err, errChanged) {
				t.Errorf("a large reply gave %v", err)
			}
			must(t, await(t, call("calm")))
			close(unblock)
			must(t, await(t, stuck))
		}
	})
}

func TestQuickHandlerThatWaitsCanBeCancelled(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c, g := s.client(t, nil), s.gate("wait")
		s.markQuick("wait")
		ctx, cancel := context.WithCancel(context.Background())
		call := startCall(ctx, c, "wait", nil)
		remote := await(t, g.entered)
		cancel()
		await(t, remote.Done())
		wantError(t, await(t, call), Canceled, sent, "")
	})
}

func TestRequestReadsAnyRange(t *testing.T) {
	s := fabric.serve(t, nil)
	c := s.client(t, nil)
	for _, size := range []int64{1000, 400 * kib} {
		body, kept := noise(3, int(size)), make(chan *Request, 1)
		s.HandleBuffers("ranges", func(_ context.Context, req *Request) (Response, error) {
			kept <- req
			for _, r := range [][2]int64{{size - 1, 1}, {7, size - 9}, {0, 10}, {0, 10}, {size, 0}} {
				got := make([]byte, r[1])
				if err := req.Pull(r[0], scatter(got)...); err != nil || !bytes.Equal(got, body[r[0]:][:r[1]]) {
					t.Errorf("the range %v of %d bytes is wrong: %v", r, size, err)
				}
			}
			two := make([]byte, 2)
			for _, offset := range []int64{-1, size - 1, 1<<63 - 1} {
				wantError(t, req.Pull(offset, two), InvalidArgument, sent, "not within the body")
			}
			if n, err := req.ReadAt(two, size-1); n != 1 || err != io.EOF || two[0] != body[size-1] {
				t.Errorf("ReadAt over the end gave %d, %v", n, err)
			}
			if n, err := req.ReadAt(two, size); n != 0 || err != io.EOF {
				t.Errorf("ReadAt at the end gave %d, %v", n, err)
			}
			return Response{}, nil
		})
		_, err := c.CallBuffers(patient(t), "ranges", Message{Body: scatter(body)}, nil)
		must(t, err)
		wantError(t, await(t, kept).Pull(0, make([]byte, 1)), InvalidArgument, sent, "after its handler returned")
	}
}

func TestManyTinyBuffers(t *testing.T) {
	c := fabric.serve(t, nil).client(t, nil)
	req, got := noise(4, 300*kib), make([]byte, 300*kib)
	cut := func(b []byte, n int) (list [][]byte) {
		for ; len(b) > 0; b = b[min(n, len(b)):] {
			list = append(list, b[:min(n, len(b))])
		}
		return list
	}
	_, err := c.CallBuffers(patient(t), "echo", Message{Body: cut(req, 61)}, cut(got, 97))
	if err != nil || !bytes.Equal(got, req) {
		t.Errorf("the reply is wrong: %v", err)
	}
}

func TestReleaseRunsOnceHoweverTheCallEnds(t *testing.T) {
	lines := captureLog(t)
	s := fabric.serve(t, nil)
	c := s.client(t, nil)
	released := make(chan struct{}, 100)
	for _, tc := range []struct {
		size, room int
		err        error
		want       Code
	}{
		{10, 10, nil, OK},
		{300 * kib, 300 * kib, nil, OK},
		{10, 9, nil, ResourceExhausted},
		{300 * kib, 9, nil, ResourceExhausted},
		{300 * kib, 300 * kib, errors.New("failed"), Unknown},
	} {
		s.HandleBuffers("get", func(context.Context, *Request) (Response, error) {
			return Response{Body: [][]byte{make([]byte, tc.size)}, Release: func() {
				released <- struct{}{}
				panic("in Release")
			}}, tc.err
		})
		s.markQuick("get")
		reply, err := c.CallBuffers(patient(t), "get", Message{}, [][]byte{make([]byte, tc.room)})
		if CodeOf(err) != tc.want || tc.err == nil && reply.Size != int64(tc.size) {
			t.Errorf("%+v: got %+v, %v", tc, reply, err)
		}
		await(t, released)
		await(t, lines)
	}
	must(t, s.Shutdown(patient(t)))
	if len(released) > 0 {
		t.Error("a Release ran twice")
	}
}

func TestHandlerOfSlowCallsLeavesTheReadLoop(t *testing.T) {
	s := fabric.serve(t, nil)
	c := s.client(t, nil)
	s.HandleFunc("slow", func(context.Context, []byte) ([]byte, error) { return noise(1, mib)[:0], nil })
	s.markQuick("slow")
	must(t, roundTrip(patient(t), c, "slow", nil))
	if s.isQuick("slow") {
		t.Error("a slow handler stays on the read loop")
	}
}
