package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/conn"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fabric() (network, anyPort string) {
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		return "rdma", net.JoinHostPort(addr, "0")
	}
	return "sluice", "127.0.0.1:0"
}

// start serves that many blocks until the test ends, and returns a way to make clients.
func start(t *testing.T, blocks int, transports ...conn.Transport) func() *client {
	network, anyPort := fabric()
	if transports != nil {
		network = "sluice"
	}
	cfg := &cm.Config{MaxMessageSize: maxMessage, Transports: transports}
	l, err := cm.Listen(t.Context(), network, anyPort, cfg)
	check(t, err)
	served := make(chan error, 1)
	go func() { served <- newCache(make([]byte, blocks*blockSize)).serve(t.Context(), l) }()
	t.Cleanup(func() { check(t, <-served) })
	return func() *client {
		c, err := dial(t.Context(), network, l.Addr().String(), cfg)
		check(t, err)
		t.Cleanup(func() { c.Close() })
		return c
	}
}

func wantHits(t *testing.T, c *client, prompt string, want int) {
	t.Helper()
	if hits, err := prefill(t.Context(), c, strings.Fields(prompt)); hits != want || err != nil {
		t.Fatalf("%q has %d hits, want %d; error %v", prompt, hits, want, err)
	}
}

// hangUp ends c with a malformed request, and waits until the server has closed its end.
func hangUp(t *testing.T, c *client, request string) {
	t.Helper()
	check(t, c.Send(t.Context(), []byte(request)))
	if _, err := c.Recv(t.Context()); err != io.EOF {
		t.Fatalf("%q gave %v", request, err)
	}
}

func TestPromptsShareTheirBeginnings(t *testing.T) {
	for _, transports := range [][]conn.Transport{nil, {conn.TCP}} {
		c := start(t, 16, transports...)()
		wantHits(t, c, "a b c", 0)
		wantHits(t, c, "a b c", 3)
		wantHits(t, c, "a b x c", 2)
		wantHits(t, c, "b c", 0)
	}
}

func TestEvictionSparesWhatIsRead(t *testing.T) {
	c := start(t, 2)()
	wantHits(t, c, "a", 0)
	wantHits(t, c, "b", 0)
	wantHits(t, c, "a", 1)
	wantHits(t, c, "c", 0)
	wantHits(t, c, "a", 1)
	wantHits(t, c, "b", 0)
	wantHits(t, c, "more words than the cache has blocks", 0)
}

func TestLeases(t *testing.T) {
	store := newCache(make([]byte, blockSize))
	keys := keysOf([]string{"a", "b"})
	lease := func(op byte, k key, want uint32) []uint32 {
		t.Helper()
		got := store.lease(op, k[:])
		if !slices.Equal(got, []uint32{want}) {
			t.Fatalf("%c got the slots %v, want %d", op, got, want)
		}
		return got
	}
	unfinished := lease(opPut, keys[0], 0)
	lease(opGet, keys[0], noSlot)
	store.release(unfinished, false)
	lease(opGet, keys[0], noSlot)
	store.release(lease(opPut, keys[0], 0), true)
	reading := lease(opGet, keys[0], 0)
	lease(opPut, keys[1], noSlot)
	store.release(reading, false)
	lease(opPut, keys[1], 0)
}

func TestWorkersNeverSeeAWrongBlock(t *testing.T) {
	connect := start(t, 8)
	var workers sync.WaitGroup
	defer workers.Wait()
	for _, c := range []*client{connect(), connect(), connect()} {
		workers.Go(func() {
			for i := range 40 {
				if _, err := prefill(t.Context(), c, strings.Fields(fmt.Sprint("a ", i%2, i%3, i%5))); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
}

func TestBadRequests(t *testing.T) {
	connect := start(t, 1)
	for _, request := range []string{"", "?", "gk", "dd"} {
		hangUp(t, connect(), request)
	}
	wantHits(t, connect(), "a", 0)
}

func flagsFor(more ...string) []string {
	network, anyPort := fabric()
	return append([]string{"-network", network, "-addr", anyPort, "-blocks", "16"}, more...)
}

func TestDemonstration(t *testing.T) {
	var out strings.Builder
	check(t, run(t.Context(), flagsFor(), &out))
	if !strings.Contains(out.String(), "3 blocks from the cache, 3 computed\n") {
		t.Error(out.String())
	}
}

func TestServerAndWorkerByFlags(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	banner, w := io.Pipe()
	served := make(chan error, 1)
	go func() {
		err := run(ctx, flagsFor("-serve"), w)
		w.CloseWithError(err)
		served <- err
	}()
	line, err := bufio.NewReader(banner).ReadString('\n')
	check(t, err)
	addr := strings.TrimSpace(strings.TrimPrefix(line, "listening on"))

	var out strings.Builder
	check(t, run(ctx, flagsFor("-addr", addr, "two", "words"), &out))
	if want := "\"two words\": 0 blocks from the cache, 2 computed\n"; out.String() != want {
		t.Errorf("got %q, want %q", out.String(), want)
	}
	for _, args := range [][]string{{"-serve", "word"}, {"-blocks", "0"}} {
		if err := run(ctx, flagsFor(args...), &out); err == nil || !strings.Contains(err.Error(), "give -serve") {
			t.Errorf("%s: got %v", args, err)
		}
	}
	stop()
	check(t, <-served)
}
