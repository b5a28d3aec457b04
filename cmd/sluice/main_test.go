package main

import (
	"bytes"
	"context"
	"errors"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func must[T any](t *testing.T) func(T, error) T {
	return func(v T, err error) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func sluice(ctx context.Context, args ...string) (code int, out, log string) {
	var o, l bytes.Buffer
	code = run(ctx, args, console{&o, &l})
	return code, o.String(), l.String()
}

// onFabric makes an address demand the fabric under test.
func onFabric(address string) string { return testenv.Current().Network + "://" + address }

type sharedLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *sharedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *sharedLog) await(t *testing.T, pattern string) (match []string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		l.mu.Lock()
		defer l.mu.Unlock()
		match = regexp.MustCompile(pattern).FindStringSubmatch(l.text.String())
		if match == nil {
			return errors.New("no " + pattern + " in: " + l.text.String())
		}
		return nil
	})
	return match
}

// start runs a command that listens, until the test ends, and returns its address.
func start(t *testing.T, args ...string) string {
	t.Helper()
	log, code := new(sharedLog), make(chan int, 1)
	go func() { code <- run(t.Context(), args, console{log, log}) }()
	t.Cleanup(func() {
		if c := <-code; c != 0 {
			t.Errorf("%v exited with %d", args, c)
		}
	})
	return log.await(t, `listening on (\S+) `)[1]
}

func TestCommandLine(t *testing.T) {
	for line, want := range map[string]int{
		"help": 0, "help doctor": 0, "perf -h": 0, "proxy --help": 0, "help version": 0,
		"version now": 2, "doctor --time 2s": 2, "perf --listen --check 127.0.0.1:0": 2,
		"": 2, "nurse": 2, "doctor --x": 2, "doctor noport": 2, "perf": 2, "proxy 127.0.0.1:0": 2,
		"proxy udp://127.0.0.1:0 127.0.0.1:0": 2, "proxy 127.0.0.1:0 127.0.0.1:0": 2, "proxy 127.0.0.1:0 127.0.0.1:99999": 2,
		"perf 127.0.0.1:0 --sizes 17M": 2, "perf 127.0.0.1:0 --time 1h": 2, "perf --listen --json 127.0.0.1:0": 2,
	} {
		code, out, log := sluice(t.Context(), strings.Fields(line)...)
		if code != want || (want == 0) != strings.HasPrefix(out, "Usage:") || (want == 0) != (log == "") {
			t.Errorf("%q: exit code %d, want %d\n%s%s", line, code, want, out, log)
		}
	}
}
