package main

import (
	"context"
	"errors"
	"time"

	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

const (
	// maxMemory bounds the chunks in memory for all clients together.
	maxMemory = 64 * chunkSize
	pageSize  = 1000 // keys in one answer to list
)

type server struct {
	rpc       *rpc.Server
	store     *store
	transfers transfers
}

// newServer serves any client if token is empty.
func newServer(st *store, idle time.Duration, token string, shared rpc.Config) *server {
	config := &rpc.ServerConfig{Config: shared, MaxMemory: maxMemory}
	config.MaxBodySize = chunkSize
	if token != "" {
		config.Authenticate = requireToken(token)
	}
	s := &server{
		rpc:       rpc.NewServer(config),
		store:     st,
		transfers: transfers{idle: idle, open: map[string]*transfer{}},
	}
	s.rpc.HandleBuffers(methodWrite, s.write)
	s.rpc.HandleBuffers(methodRead, s.read)
	methodCreate.Handle(s.rpc, s.create)
	methodCommit.Handle(s.rpc, s.commit)
	methodOpen.Handle(s.rpc, s.open)
	methodClose.Handle(s.rpc, func(_ context.Context, q *query) (*answer, error) {
		s.transfers.drop(q.Transfer)
		return &answer{}, nil
	})
	methodList.Handle(s.rpc, func(_ context.Context, q *query) (*answer, error) {
		entries, more, err := st.list(q.Prefix, q.After, pageSize)
		return &answer{Entries: entries, More: more}, err
	})
	methodDelete.Handle(s.rpc, func(_ context.Context, q *query) (*answer, error) { return &answer{}, st.remove(q.Key) })
	methodWatch.HandleStream(s.rpc, st.changes.serve)
	return s
}

func (s *server) close() {
	s.rpc.Close()
	s.transfers.dropAll()
}

func (s *server) create(_ context.Context, q *query) (*answer, error) {
	u, err := s.store.create(q.Key)
	if err != nil {
		return nil, err
	}
	id, err := s.transfers.add(u)
	return &answer{Transfer: id}, err
}

func (s *server) commit(_ context.Context, q *query) (*answer, error) {
	file := s.transfers.take(q.Transfer)
	if file == nil {
		return nil, errNoTransfer
	}
	err := rpc.Errorf(rpc.InvalidArgument, "only an upload can be committed")
	if u, ok := file.(*upload); ok {
		err = u.commit(q.Size)
	}
	if closeErr := file.Close(); closeErr != nil {
		err = errors.Join(err, closeErr)
	}
	return &answer{}, err
}

func (s *server) open(_ context.Context, q *query) (*answer, error) {
	d, err := s.store.open(q.Key)
	if err != nil {
		return nil, err
	}
	id, err := s.transfers.add(d)
	return &answer{Transfer: id, Size: d.size}, err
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
		buf, err := borrow(ctx)
		if err != nil {
			return err
		}
		defer release(buf)
		if err := req.Pull(0, buf.Bytes()[:req.Size]); err != nil {
			return err
		}
		return u.write(buf.Bytes(), q.Offset, req.Size)
	})
}

// read lends its buffer to the response, because the client pulls from it after read returns.
func (s *server) read(ctx context.Context, req *rpc.Request) (resp rpc.Response, err error) {
	q, err := decodeQuery(req.Header)
	if err != nil {
		return resp, err
	}
	err = use(&s.transfers, q.Transfer, func(d *download) error {
		buf, err := borrow(ctx)
		if err != nil {
			return err
		}
		body, err := d.read(buf.Bytes(), q.Offset, q.Size)
		resp = rpc.Response{Body: [][]byte{body}, Release: func() { release(buf) }}
		return err
	})
	return resp, err
}

// borrow waits for the client's share of maxMemory to have room for a chunk, which it holds until the call ends.
func borrow(ctx context.Context) (mempool.Buffer, error) {
	if err := rpc.Reserve(ctx, chunkSize); err != nil {
		return mempool.Buffer{}, err
	}
	buf, err := mempool.GetContext(ctx, chunkSize)
	if err != nil {
		return buf, rpc.Errorf(rpc.ResourceExhausted, "the server has no buffer: %w", err)
	}
	return buf, nil
}
