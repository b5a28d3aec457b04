package main

import (
	"bytes"
	"encoding/gob"
	"errors"
	"io"
	"maps"
	"sync"

	"github.com/hashicorp/raft"
	"go.uber.org/atomic"
)

// A store is the replicated state machine: a map whose values never change in place.
type store struct {
	// restored is the number of values in the last snapshot that was installed. It
	// comes first for alignment.
	restored atomic.Int64

	mu     sync.Mutex
	values map[string][]byte
}

// command encodes the setting of a key, which must hold no "=".
func command(key string, value []byte) []byte { return append([]byte(key+"="), value...) }

func (s *store) Apply(entry *raft.Log) any {
	key, value, _ := bytes.Cut(entry.Data, []byte("="))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[string(key)] = value
	return nil
}

func (s *store) holds(want map[string][]byte) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.EqualFunc(s.values, want, bytes.Equal)
}

func (s *store) Snapshot() (raft.FSMSnapshot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return snapshot(maps.Clone(s.values)), nil
}

func (s *store) Restore(r io.ReadCloser) error {
	var values snapshot
	if err := gob.NewDecoder(r).Decode(&values); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values = values
	s.restored.Store(int64(len(values)))
	return nil
}

type snapshot map[string][]byte

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if err := gob.NewEncoder(sink).Encode(s); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (snapshot) Release() {}
