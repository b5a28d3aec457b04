package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/rpc"
)

func (f *fixture) stop(signal os.Signal) {
	f.Helper()
	if runtime.GOOS == "windows" {
		signal = os.Kill // the only one that it can send
	}
	check(f.T, f.process.Signal(signal))
	if err := f.wait(); signal != os.Kill {
		check(f.T, err)
	}
}

// The names and the JSON are those that released clients and servers use.
func TestWireMethods(t *testing.T) {
	c := serve(t, t.TempDir()).raw()
	call := func(method, request string) string {
		t.Helper()
		reply, err := c.Call(t.Context(), method, []byte(request))
		check(t, err)
		return string(reply)
	}
	transfer := strings.TrimSuffix(call("create", `{"Key":"k"}`), "}")
	_, err := c.CallBuffers(t.Context(), "write", rpc.Message{Header: []byte(transfer + "}"), Body: [][]byte{[]byte("abc")}}, nil)
	check(t, err)
	got := call("commit", transfer+`,"Size":3}`) + call("list", `{"Prefix":"k"}`)
	opened, into := call("open", `{"Key":"k"}`), make([]byte, 3)
	_, err = c.CallBuffers(t.Context(), "read", rpc.Message{Header: []byte(opened)}, [][]byte{into})
	check(t, err)
	got += string(into) + call("close", opened) + call("delete", `{"Key":"k"}`)
	if want := `{}{"Entries":[{"Key":"k","Size":3}]}abc{}{}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestWatch(t *testing.T) {
	f := serve(t, t.TempDir())
	watch := func(ctx context.Context) (expect func(lines ...string)) {
		r, w := io.Pipe()
		t.Cleanup(func() { r.Close() })
		go func() {
			fmt.Fprintln(w, "status", run(ctx, f.args([]string{"watch", "a/"}), nil, w, w))
			w.Close()
		}()
		output := bufio.NewScanner(r)
		return func(lines ...string) {
			t.Helper()
			for _, want := range lines {
				if !output.Scan() || !strings.Contains(output.Text(), want) {
					t.Fatalf("got %q, want %q", output.Text(), want)
				}
			}
		}
	}
	ctx, interrupt := context.WithCancel(t.Context())
	first, second := watch(ctx), watch(t.Context())
	first("watching")
	second("watching")
	f.must([]byte("123"), "put", "a/1", "-")
	f.must(nil, "put", "b", "-")
	f.fails(exitNotFound, "no such key", "delete", "a/2")
	f.must(nil, "delete", "a/1")
	first("put\t3\ta/1", "delete\t0\ta/1")
	second("put\t3\ta/1", "delete\t0\ta/1")
	interrupt()
	first("status 0")
	if runtime.GOOS != "windows" {
		f.stop(os.Interrupt)
		second("shutting down; watch again", "status 1")
	}
}

func TestSlowWatcherHoldsUpNothing(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	st := &store{}
	s := newServer(st, time.Hour, "", rpc.Config{})
	defer s.close()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	go func() { _ = s.rpc.Serve(l) }()
	c, err := rpc.Dial(ctx, "tcp", l.Addr().String(), nil)
	check(t, err)
	defer c.Close()
	watch := func() *rpc.TypedStream[query, change] {
		stream, err := methodWatch.OpenStream(ctx, c)
		check(t, err)
		check(t, stream.Send(&query{}))
		_, err = stream.Recv()
		check(t, err)
		return stream
	}
	_, err = methodWatch.OpenStream(ctx, c) // which never sends its query
	check(t, err)
	watch() // which is never read
	late := watch()

	// A stream's window holds fewer of these than a backlog does.
	for i := range int64(3 * maxBacklog) {
		check(t, st.changes.apply(change{Key: strings.Repeat("k", 255), Size: i}, func() error { return nil }))
	}
	for want := int64(0); ; want++ {
		got, err := late.Recv()
		if rpc.CodeOf(err) == rpc.Aborted && want >= maxBacklog {
			break
		}
		if err != nil || got.Size != want {
			t.Fatalf("got %+v and %v, want change %d", got, err, want)
		}
	}
	check(t, s.rpc.Shutdown(ctx))
}

func TestToken(t *testing.T) {
	file := func(content string) string {
		name := filepath.Join(t.TempDir(), "token")
		check(t, os.WriteFile(name, []byte(content), 0o600))
		return name
	}
	f, right := serve(t, t.TempDir(), "-token-file", file("secret\n")), file(" secret")
	f.must([]byte("123"), "put", "-token-file", right, "k", "-")
	for _, args := range [][]string{{"delete", "k"}, {"delete", "-wait", "k"}, {"watch"}, {"delete", "-token-file", file("secre"), "k"}} {
		f.fails(exitFailure, "token is missing or wrong", args...)
	}
	f.wantObject("k", []byte("123"), "-token-file", right)
	for _, content := range []string{" \n", strings.Repeat("x", maxTokenSize+1)} {
		f.fails(exitUsage, "must hold a secret", "serve", "-token-file", file(content), f.dir)
	}
	f.fails(exitUsage, "-token-file", "serve", "-token-file", "", f.dir)
	serve(t, t.TempDir()).must(nil, "list", "-token-file", right)
}

// A tripwire is a file that calls midway when its second chunk is first read.
type tripwire struct {
	*bytes.Reader
	midway func()
}

func (w tripwire) Read(p []byte) (int, error) {
	if w.Size()-int64(w.Len()) >= chunkSize {
		w.midway()
	}
	return w.Reader.Read(p)
}

func TestRestartUnderLoadFailsNoPut(t *testing.T) {
	f, data := serve(t, t.TempDir()), random(chunkSize+chunkSize/2)
	clients := f // every server takes the first one's address
	var mu sync.Mutex
	stored := map[string][]byte{}
	put := func(key string, content []byte, midway func()) (stderr string) {
		_, stderr, status := clients.try(t.Context(), tripwire{bytes.NewReader(content), midway}, "put", "-wait", key, "-")
		if status != 0 {
			t.Errorf("put %s: status %d: %s", key, status, stderr)
		}
		mu.Lock()
		defer mu.Unlock()
		stored[key] = content
		return stderr
	}

	for round, signal := range []os.Signal{os.Interrupt, os.Kill} {
		var load, running sync.WaitGroup
		restarted := make(chan struct{})
		// Two clients put all the time, and the restart finds them wherever they are.
		running.Add(3)
		for client := range 2 {
			load.Go(func() {
				ready := sync.OnceFunc(running.Done)
				for i := range 1000 {
					put(fmt.Sprint(round, "/", client, "/", i%4), data[i:i+300<<10], nil)
					ready()
					select {
					case <-restarted:
						return
					default:
					}
				}
			})
		}
		// A third is sure to lose its transfer.
		load.Go(func() {
			stderr := put(fmt.Sprint(round, "/midway"), data, sync.OnceFunc(func() {
				running.Done()
				<-restarted
			}))
			if !strings.Contains(stderr, "starts again") {
				t.Errorf("the put that spans the restart says %q", stderr)
			}
		})
		running.Wait()
		f.stop(signal)
		// A fourth starts with no server.
		load.Go(func() { put(fmt.Sprint(round, "/early"), data[:9], nil) })
		f = serve(t, f.dir, "-addr", f.addr)
		close(restarted)
		load.Wait()
	}
	for key, content := range stored {
		f.wantObject(key, content)
	}
	f.wantUploads(0)
}

func TestPutFromAPipeCannotStartAgain(t *testing.T) {
	f := serve(t, t.TempDir())
	stdin := io.MultiReader(strings.NewReader("123"), hook(func() error {
		f.stop(os.Interrupt)
		f = serve(t, f.dir, "-addr", f.addr)
		return nil
	}))
	if _, stderr, status := f.try(t.Context(), stdin, "put", "-wait", "k", "-"); status != exitFailure || !strings.Contains(stderr, "only a put from a file") {
		t.Errorf("got status %d and %q", status, stderr)
	}
	f.fails(exitNotFound, "no such key", "get", "k", "-")
}
