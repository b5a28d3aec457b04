package main

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

const (
	// maxBuffers bounds the chunks in memory for all clients together.
	maxBuffers = 64
	pageSize   = 1000 // keys in one answer to list
)

type server struct {
	rpc       *rpc.Server
	store     *store
	transfers transfers
	buffers   chan struct{} // one token for each buffer on loan
}

func newServer(st *store, idle time.Duration, config rpc.Config) *server {
	config.MaxBodySize = chunkSize
	s := &server{
		rpc:       rpc.NewServer(&rpc.ServerConfig{Config: config}),
		store:     st,
		transfers: transfers{idle: idle, open: map[string]*transfer{}},
		buffers:   make(chan struct{}, maxBuffers),
	}
	s.rpc.HandleBuffers(methodWrite, s.write)
	s.rpc.HandleBuffers(methodRead, s.read)
	s.handle(methodCreate, s.create)
	s.handle(methodCommit, s.commit)
	s.handle(methodOpen, s.open)
	s.handle(methodClose, func(q query) (answer, error) {
		s.transfers.drop(q.Transfer)
		return answer{}, nil
	})
	s.handle(methodList, func(q query) (a answer, err error) {
		a.Entries, a.More, err = st.list(q.Prefix, q.After, pageSize)
		return a, err
	})
	s.handle(methodDelete, func(q query) (answer, error) { return answer{}, st.remove(q.Key) })
	return s
}

func (s *server) close() {
	s.rpc.Close()
	s.transfers.dropAll()
}

func (s *server) handle(method string, f func(query) (answer, error)) {
	s.rpc.HandleFunc(method, func(_ context.Context, req []byte) ([]byte, error) {
		q, err := decodeQuery(req)
		if err != nil {
			return nil, err
		}
		a, err := f(q)
		if err != nil {
			return nil, err
		}
		return json.Marshal(a)
	})
}

func (s *server) create(q query) (answer, error) {
	u, err := s.store.create(q.Key)
	if err != nil {
		return answer{}, err
	}
	id, err := s.transfers.add(u)
	return answer{Transfer: id}, err
}

func (s *server) commit(q query) (answer, error) {
	file := s.transfers.take(q.Transfer)
	if file == nil {
		return answer{}, errNoTransfer
	}
	err := rpc.Errorf(rpc.InvalidArgument, "only an upload can be committed")
	if u, ok := file.(*upload); ok {
		err = u.commit(q.Size)
	}
	if closeErr := file.Close(); closeErr != nil {
		err = errors.Join(err, closeErr)
	}
	return answer{}, err
}

func (s *server) open(q query) (answer, error) {
	d, err := s.store.open(q.Key)
	if err != nil {
		return answer{}, err
	}
	id, err := s.transfers.add(d)
	return answer{Transfer: id, Size: d.size}, err
}

// write sees the header and the size first, so a refused chunk is never pulled.
func (s *server) write(ctx context.Context, req *rpc.Request) (rpc.Response, error) {
	q, err := decodeQuery(req.Header)
	if err != nil {
		return rpc.Response{}, err
	}
	if q.Offset < 0 || q.Offset%chunkSize != 0 || req.Size == 0 || req.Size > chunkSize {
		return rpc.Response{}, rpc.Errorf(rpc.InvalidArgument, "%d bytes at %d are not a chunk", req.Size, q.Offset)
	}
	return rpc.Response{}, use(&s.transfers, q.Transfer, func(u *upload) error {
		buf, giveBack, err := s.borrow(ctx)
		if err != nil {
			return err
		}
		defer giveBack()
		if err := req.Pull(0, buf[:req.Size]); err != nil {
			return err
		}
		return u.write(buf, q.Offset, req.Size)
	})
}

// read lends its buffer to the response, because the client pulls from it after read returns.
func (s *server) read(ctx context.Context, req *rpc.Request) (resp rpc.Response, err error) {
	q, err := decodeQuery(req.Header)
	if err != nil {
		return resp, err
	}
	err = use(&s.transfers, q.Transfer, func(d *download) error {
		buf, giveBack, err := s.borrow(ctx)
		if err != nil {
			return err
		}
		body, err := d.read(buf, q.Offset, q.Size)
		resp = rpc.Response{Body: [][]byte{body}, Release: giveBack}
		return err
	})
	return resp, err
}

// borrow waits its turn for one chunk of pool memory.
func (s *server) borrow(ctx context.Context) (chunk []byte, giveBack func(), err error) {
	select {
	case s.buffers <- struct{}{}:
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
	buf, err := mempool.Get(chunkSize)
	if err != nil {
		<-s.buffers
		return nil, nil, rpc.Errorf(rpc.ResourceExhausted, "the server has no buffer: %v", err)
	}
	return buf.Bytes(), func() { release(buf); <-s.buffers }, nil
}
