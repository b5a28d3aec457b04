package main

import (
	"crypto/rand"
	"errors"
	"io"
	"log"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/rpc"
)

// maxTransfers bounds the files that clients can hold open.
const maxTransfers = 512

// transfers holds the uploads and downloads between their calls. A client that
// dies says nothing, so each expires when it has been idle.
type transfers struct {
	idle time.Duration

	mu   sync.Mutex
	open map[string]*transfer
}

type transfer struct {
	file   io.Closer // an *upload or a *download
	expiry *time.Timer
	users  sync.WaitGroup
}

var errNoTransfer = &rpc.Error{
	Code:    rpc.InvalidArgument,
	Message: "no such transfer: it was idle for longer than the server's -idle, or the server restarted; start again",
	Details: detailNoTransfer,
}

// add takes file over, even if it fails.
func (ts *transfers) add(file io.Closer) (id string, err error) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if len(ts.open) >= maxTransfers {
		return "", errors.Join(rpc.Errorf(rpc.ResourceExhausted, "the server has %d transfers open; try later", maxTransfers), file.Close())
	}
	name := rand.Text()
	ts.open[name] = &transfer{file: file, expiry: time.AfterFunc(ts.idle, func() { ts.drop(name) })}
	return name, nil
}

// use runs f on a transfer of type T, which stays open meanwhile.
func use[T io.Closer](ts *transfers, id string, f func(T) error) error {
	ts.mu.Lock()
	t := ts.open[id]
	if t == nil {
		ts.mu.Unlock()
		return errNoTransfer
	}
	t.expiry.Reset(ts.idle)
	t.users.Add(1)
	ts.mu.Unlock()
	defer t.users.Done()
	file, ok := t.file.(T)
	if !ok {
		return rpc.Errorf(rpc.InvalidArgument, "the transfer goes in the other direction")
	}
	return f(file)
}

// take ends a transfer, and returns its file once no call uses it, or nil if there is none.
func (ts *transfers) take(id string) io.Closer {
	ts.mu.Lock()
	t := ts.open[id]
	delete(ts.open, id)
	ts.mu.Unlock()
	if t == nil {
		return nil
	}
	t.expiry.Stop()
	t.users.Wait()
	return t.file
}

func (ts *transfers) drop(id string) {
	if file := ts.take(id); file != nil {
		if err := file.Close(); err != nil {
			log.Print("blobstore: ending a transfer: ", err)
		}
	}
}

func (ts *transfers) dropAll() {
	ts.mu.Lock()
	ids := slices.Collect(maps.Keys(ts.open))
	ts.mu.Unlock()
	for _, id := range ids {
		ts.drop(id)
	}
}
