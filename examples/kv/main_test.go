package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fabric(t *testing.T) (network, anyPort string, cfg *cm.Config) {
	cfg = &cm.Config{MaxMessageSize: maxMessage, TrustPeers: os.Getenv("VM_FABRIC") == "siw"}
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		return "rdma", net.JoinHostPort(addr, "0"), cfg
	}
	if runtime.GOOS != "linux" {
		t.Skip("shm needs Linux")
	}
	return "shm", "127.0.0.1:0", cfg
}

// start serves c until the test ends, and returns a way to make clients.
func start(t *testing.T, c *cache) func() *client {
	network, anyPort, cfg := fabric(t)
	l, err := cm.Listen(t.Context(), network, anyPort, cfg)
	check(t, err)
	served := make(chan error, 1)
	go func() { served <- c.serve(t.Context(), l) }()
	t.Cleanup(func() { check(t, <-served) })
	return func() *client {
		cl, err := dial(t.Context(), network, l.Addr().String(), cfg)
		check(t, err)
		t.Cleanup(cl.close)
		return cl
	}
}

// wantGet also checks the lookups, READs and retries that the get takes.
func wantGet(t *testing.T, c *client, key, want string, cost [3]int) {
	t.Helper()
	c.lookups, c.reads, c.retries = 0, 0, 0
	value, err := c.get(t.Context(), key)
	check(t, err)
	if got := [3]int{c.lookups, c.reads, c.retries}; string(value) != want || got != cost {
		t.Errorf("%s: got %q at the cost %v, want %q at %v", key, value, got, want, cost)
	}
}

func TestChangeIsDetected(t *testing.T) {
	connect := start(t, newCache(4))
	writer, reader := connect(), connect()
	check(t, writer.put(t.Context(), "k", []byte("old")))
	wantGet(t, reader, "k", "old", [3]int{1, 1, 0})
	for _, value := range []string{"new", "new", "", strings.Repeat("x", maxValue), "x"} {
		check(t, writer.put(t.Context(), "k", []byte(value)))
		wantGet(t, reader, "k", value, [3]int{1, 2, 1})
		wantGet(t, reader, "k", value, [3]int{0, 1, 0})
	}
}

func TestEvictionIsDetected(t *testing.T) {
	c := start(t, newCache(2))()
	for _, key := range []string{"a", "b", "c"} {
		check(t, c.put(t.Context(), key, []byte("of "+key)))
		wantGet(t, c, key, "of "+key, [3]int{1, 1, 0})
	}
	if value, err := c.get(t.Context(), "a"); !errors.Is(err, errMissing) || c.retries != 1 {
		t.Errorf("got %q, %v after %d retries", value, err, c.retries)
	}
	wantGet(t, c, "b", "of b", [3]int{0, 1, 0})
	wantGet(t, c, "c", "of c", [3]int{0, 1, 0})
}

func TestEveryTearIsDetected(t *testing.T) {
	const size = 100
	before, after := make([]byte, headerSize+size), make([]byte, headerSize+size)
	fillSlot(before, 1, bytes.Repeat([]byte{'a'}, size))
	fillSlot(after, 2, bytes.Repeat([]byte{'b'}, size))
	for cut := range len(before) + 1 {
		for _, seen := range [][]byte{slices.Concat(before[:cut], after[cut:]), slices.Concat(after[:cut], before[cut:])} {
			if intact(seen, 1) != bytes.Equal(seen, before) || intact(seen, 2) != bytes.Equal(seen, after) {
				t.Errorf("cut at %d: misjudged %q", cut, seen)
			}
		}
	}
}

// The server's put has got as far as the header when the READ comes.
func TestHalfWrittenValueIsNotReturned(t *testing.T) {
	store := newCache(1)
	store.put("k", []byte("whole"))
	at := store.index["k"]
	store.slots[headerSize] ^= 1
	store.index["k"] = location{Version: at.Version, Length: maxValue + 1} // so that the retry fails
	c := start(t, store)()
	c.known["k"] = at
	if value, err := c.get(t.Context(), "k"); err == nil || !strings.Contains(err.Error(), "not a location") || c.retries != 1 {
		t.Errorf("got %q, %v after %d retries", value, err, c.retries)
	}
}

func TestReadersRaceAWriter(t *testing.T) {
	const puts, maxGets = 250, 20000
	valueOf := func(n byte) []byte { return bytes.Repeat([]byte{n}, maxValue-int(n%3)) }
	connect := start(t, newCache(1))
	writer := connect()
	check(t, writer.put(t.Context(), "k", valueOf(0)))
	var readers sync.WaitGroup
	defer readers.Wait()
	for _, c := range []*client{connect(), connect(), connect()} {
		wantGet(t, c, "k", string(valueOf(0)), [3]int{1, 1, 0})
		readers.Go(func() {
			for i, last := 0, byte(0); i < maxGets && last < puts; i++ {
				value, err := c.get(t.Context(), "k")
				if err != nil || len(value) == 0 || value[0] < last || !bytes.Equal(value, valueOf(value[0])) {
					t.Errorf("after value %d: error %v, or a torn or older value: %x", last, err, value)
					return
				}
				last = value[0]
			}
		})
	}
	for n := range byte(puts) {
		check(t, writer.put(t.Context(), "k", valueOf(n+1)))
	}
}

func TestBadRequests(t *testing.T) {
	c := start(t, newCache(1))()
	for key, size := range map[string]int{"": 0, strings.Repeat("k", maxKey+1): 0, "k": maxValue + 1} {
		if err := c.put(t.Context(), key, make([]byte, size)); err == nil {
			t.Errorf("put %d bytes under a key of %d", size, len(key))
		}
	}
	for _, request := range []string{"", "p", "p\x00", "p\x02k", "?\x01k", "l\x01kv", "p\x01k" + strings.Repeat("v", maxValue+1)} {
		check(t, c.q.Send(t.Context(), []byte(request)))
		if _, err := c.reply(t.Context()); err == nil || !strings.Contains(err.Error(), "the request") {
			t.Errorf("%.8q: got %v", request, err)
		}
	}
	longest := strings.Repeat("k", maxKey)
	check(t, c.put(t.Context(), longest, make([]byte, maxValue)))
	wantGet(t, c, longest, string(make([]byte, maxValue)), [3]int{1, 1, 0})
}

func flagsFor(t *testing.T, more ...string) []string {
	network, anyPort, cfg := fabric(t)
	if network == "shm" {
		return more
	}
	args := []string{"-network", network, "-addr", anyPort}
	if cfg.TrustPeers {
		args = append(args, "-trust-peers")
	}
	return append(args, more...)
}

func TestDemonstration(t *testing.T) {
	var out strings.Builder
	check(t, run(t.Context(), flagsFor(t), &out))
	if !strings.Contains(out.String(), "got shut: lookups 1, READs 2, changes detected 1\n") {
		t.Error(out.String())
	}
}

func TestServerAndClientByFlags(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	banner, w := io.Pipe()
	args, served := flagsFor(t, "-serve"), make(chan error, 1)
	go func() {
		err := run(ctx, args, w)
		w.CloseWithError(err)
		served <- err
	}()
	line, err := bufio.NewReader(banner).ReadString('\n')
	check(t, err)
	addr := strings.TrimSpace(strings.TrimPrefix(line, "listening on"))

	var out strings.Builder
	kv := func(args string) error { return run(ctx, flagsFor(t, strings.Fields("-addr "+addr+" "+args)...), &out) }
	check(t, kv("-put k v"))
	check(t, kv("-get k"))
	if err := kv("-get other"); !errors.Is(err, errMissing) || out.String() != "v\n" {
		t.Errorf("got %v, and the output %q", err, out.String())
	}
	for _, args := range []string{"-put k", "-put k v w", "-get k v", "-get k -put k v", "-serve -get k", "k"} {
		if err := kv(args); err == nil || !strings.Contains(err.Error(), "give one of") {
			t.Errorf("%s: got %v", args, err)
		}
	}
	stop()
	check(t, <-served)
}

func TestIWARPNeedsTrust(t *testing.T) {
	network, anyPort, cfg := fabric(t)
	if !cfg.TrustPeers {
		t.Skip("this fabric confines keys")
	}
	if err := run(t.Context(), []string{"-network", network, "-addr", anyPort}, io.Discard); err == nil || !strings.Contains(err.Error(), "TrustPeers") {
		t.Errorf("got %v, want the remedy", err)
	}
}
