package main

import (
	"context"
	"strings"
	"sync"

	"github.com/sluice-rdma/sluice/rpc"
)

// maxBacklog bounds the changes that wait for one watcher, beyond those that its stream holds.
const maxBacklog = 1024

// A feed tells watchers of a store's changes. Its zero value is ready.
type feed struct {
	// mu guards watchers. It is held while a change takes effect, so that they see the true order.
	mu       sync.Mutex
	watchers map[chan change]string // each one's prefix
}

// apply runs do, and announces c if that succeeds. It waits for no watcher: one that
// is too far behind has its channel closed.
func (f *feed) apply(c change, do func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := do(); err != nil {
		return err
	}
	for backlog, prefix := range f.watchers {
		if !strings.HasPrefix(c.Key, prefix) {
			continue
		}
		select {
		case backlog <- c:
		default:
			close(backlog)
			delete(f.watchers, backlog)
		}
	}
	return nil
}

func (f *feed) subscribe(prefix string) (changes <-chan change, cancel func()) {
	backlog := make(chan change, maxBacklog)
	backlog <- change{} // which says that the watch has begun
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.watchers == nil {
		f.watchers = map[chan change]string{}
	}
	f.watchers[backlog] = prefix
	return backlog, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watchers, backlog)
	}
}

// serve leaves the stream to a goroutine, because Send and Recv wait for the client, and
// a client must not hold up a shutdown. They fail once serve has returned.
func (f *feed) serve(ctx context.Context, st *rpc.TypedStream[change, query]) error {
	ended := make(chan error, 1)
	go func() { ended <- f.relay(ctx, st) }()
	select {
	case err := <-ended:
		return err
	case <-rpc.Draining(ctx):
		return rpc.Errorf(rpc.Unavailable, "the server is shutting down; watch again, and list what you missed")
	}
}

func (f *feed) relay(ctx context.Context, st *rpc.TypedStream[change, query]) error {
	q, err := st.Recv()
	if err != nil {
		return err
	}
	changes, cancel := f.subscribe(q.Prefix)
	defer cancel()
	for {
		select {
		case c, ok := <-changes:
			if !ok {
				return rpc.Errorf(rpc.Aborted, "the watch fell over %d changes behind; watch again, and list what you missed", maxBacklog)
			}
			if err := st.Send(&c); err != nil {
				return err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
