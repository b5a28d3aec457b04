package main

import (
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-rdma/sluice/rpc"
)

// raw makes calls without the checks of the client.
func (f *fixture) raw() *client {
	c, err := rpc.Dial(f.Context(), f.network, f.addr, nil)
	check(f.T, err)
	f.Cleanup(func() { c.Close() })
	return &client{c}
}

func wantInvalid(t *testing.T, what any, err error) {
	t.Helper()
	if rpc.CodeOf(err) != rpc.InvalidArgument {
		t.Errorf("%+v: got %v, want an invalid argument", what, err)
	}
}

func TestKeysStayInTheFolder(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "outside")
	check(t, os.WriteFile(outside, []byte("outside"), 0o666))
	f := serve(t, filepath.Join(filepath.Dir(outside), "store"))
	c := f.raw()
	for _, key := range []string{"", ".", "..", "../../outside", outside, "a//b", "a/", "a\x00", "a\nb", strings.Repeat("é", 43)} {
		for _, method := range []string{"create", "open", "delete"} {
			_, err := c.Call(t.Context(), method, query{Key: key}.encode())
			wantInvalid(t, method+" "+key, err)
		}
	}

	check(t, os.Symlink("../../outside", filepath.Join(f.dir, objectsDir, "link")))
	f.fails(exitFailure, "escapes", "get", "link", "-")
	f.must([]byte("inside"), "put", "link", "-")
	f.wantObject("link", []byte("inside"))
	if got, err := os.ReadFile(outside); string(got) != "outside" {
		t.Errorf("the file outside holds %q; error %v", got, err)
	}
}

func TestBadChunksAreRefused(t *testing.T) {
	f := serve(t, t.TempDir())
	c, ctx := f.raw(), t.Context()
	chunk := func(method string, q query, body []byte) error {
		_, err := c.CallBuffers(ctx, method, rpc.Message{Header: q.encode(), Body: [][]byte{body}}, nil)
		return err
	}
	for _, u := range []struct{ offset, size int64 }{{chunkSize, chunkSize + 3}, {0, 2}, {0, 4}} {
		created, err := c.ask(ctx, methodCreate, query{Key: "k"})
		check(t, err)
		q := query{Transfer: created.Transfer, Offset: 1, Size: u.size}
		wantInvalid(t, "unaligned write", chunk(methodWrite, q, []byte("abc")))
		wantInvalid(t, "read of an upload", chunk(methodRead, q, nil))
		q.Offset = u.offset
		check(t, chunk(methodWrite, q, []byte("abc")))
		_, err = c.ask(ctx, methodCommit, q)
		wantInvalid(t, u, err)
		wantInvalid(t, "write after the end", chunk(methodWrite, q, []byte("abc")))
	}
	f.fails(exitNotFound, "no such key", "get", "k", "-")
	f.wantUploads(0)

	f.must(random(chunkSize+1), "put", "k", "-")
	opened, err := c.ask(ctx, methodOpen, query{Key: "k"})
	check(t, err)
	for _, r := range [][2]int64{{-1, 1}, {0, -1}, {chunkSize, 2}, {chunkSize - 1, 2}, {math.MaxInt64, 1}, {1, math.MaxInt64}} {
		wantInvalid(t, r, chunk(methodRead, query{Transfer: opened.Transfer, Offset: r[0], Size: r[1]}, nil))
	}
	_, err = c.Call(ctx, methodList.Name, []byte("pigeon"))
	wantInvalid(t, "a query that is no JSON", err)
}

func TestIdleTransferExpires(t *testing.T) {
	st, err := openStore(t.TempDir(), false)
	check(t, err)
	defer st.root.Close()
	synctest.Test(t, func(t *testing.T) {
		ts := &transfers{idle: time.Minute, open: map[string]*transfer{}}
		u, err := st.create("k")
		check(t, err)
		id, err := ts.add(u)
		check(t, err)
		touch := func() error { return use(ts, id, func(*upload) error { return nil }) }
		for range 3 {
			time.Sleep(ts.idle - time.Second)
			check(t, touch())
		}
		time.Sleep(ts.idle)
		synctest.Wait()
		wantInvalid(t, "an expired transfer", touch())
		if _, err := st.root.Stat(u.part); !os.IsNotExist(err) {
			t.Errorf("its file remains; error %v", err)
		}
	})
}

func TestOpenTransfersAreBounded(t *testing.T) {
	ts := &transfers{idle: time.Hour, open: map[string]*transfer{}}
	defer ts.dropAll()
	for range maxTransfers {
		_, err := ts.add(io.NopCloser(nil))
		check(t, err)
	}
	if _, err := ts.add(io.NopCloser(nil)); rpc.CodeOf(err) != rpc.ResourceExhausted {
		t.Fatalf("got %v, want a refusal", err)
	}
}
