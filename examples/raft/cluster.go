package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

const (
	writesPerStep = 32
	valueSize     = 16 << 10
)

type node struct {
	id     raft.ServerID
	addr   raft.ServerAddress
	raft   *raft.Raft
	store  *store
	stream *streamLayer
}

// A cluster is the living nodes, and the client that writes to them.
type cluster struct {
	settings
	nodes   []*node
	started int
	written map[string][]byte
}

// start runs an empty node, which is not yet a member.
func (c *cluster) start() (*node, error) {
	stream, err := listen(c.network, net.JoinHostPort(c.host, "0"))
	if err != nil {
		return nil, err
	}
	transport := raft.NewNetworkTransport(stream, 3, time.Minute, c.raftLog)
	c.started++
	n := &node{
		id:     raft.ServerID(fmt.Sprint("node", c.started)),
		addr:   transport.LocalAddr(),
		store:  &store{values: map[string][]byte{}},
		stream: stream,
	}

	config := raft.DefaultConfig()
	config.LocalID = n.id
	config.LogOutput, config.LogLevel = c.raftLog, "INFO"
	config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = c.heartbeat, c.heartbeat, c.heartbeat
	config.TrailingLogs = writesPerStep / 4
	// A real node keeps its log and its snapshots on disk.
	logs := raft.NewInmemStore()
	n.raft, err = raft.NewRaft(config, n.store, logs, logs, raft.NewInmemSnapshotStore(), transport)
	if err != nil {
		return nil, errors.Join(err, transport.Close())
	}
	c.nodes = append(c.nodes, n)
	return n, nil
}

// kill ends a node as a crash would: its peers see only that its connections reset.
func (c *cluster) kill(n *node) error {
	c.nodes = slices.DeleteFunc(c.nodes, func(m *node) bool { return m == n })
	stopped := n.raft.Shutdown()
	n.stream.reset()
	return stopped.Error()
}

func (c *cluster) stop() (err error) {
	for len(c.nodes) > 0 {
		err = errors.Join(err, c.kill(c.nodes[0]))
	}
	return err
}

// leader waits until some node leads.
func (c *cluster) leader(ctx context.Context) (*node, error) {
	var i int
	err := await(ctx, "an election", func() bool {
		i = slices.IndexFunc(c.nodes, func(n *node) bool { return n.raft.State() == raft.Leader })
		return i >= 0
	})
	if err != nil {
		return nil, err
	}
	return c.nodes[i], nil
}

// submit commits a change. The lead may move at any time, so like every Raft client
// it follows the leader, and the change must be safe to make twice.
func (c *cluster) submit(ctx context.Context, change func(*raft.Raft) raft.Future) error {
	for {
		leader, err := c.leader(ctx)
		if err != nil {
			return err
		}
		err = change(leader.raft).Error()
		if !errors.Is(err, raft.ErrNotLeader) && !errors.Is(err, raft.ErrLeadershipLost) {
			return err
		}
	}
}

// write commits a random value under a new key.
func (c *cluster) write(ctx context.Context) error {
	key, value := fmt.Sprint("key", len(c.written)), make([]byte, valueSize)
	rand.Read(value)
	c.written[key] = value
	return c.submit(ctx, func(r *raft.Raft) raft.Future { return r.Apply(command(key, value), 0) })
}

// agree waits until every node holds exactly what was written.
func (c *cluster) agree(ctx context.Context) error {
	for _, n := range c.nodes {
		if err := await(ctx, string(n.id)+" to catch up", func() bool { return n.store.holds(c.written) }); err != nil {
			return err
		}
	}
	return nil
}

func await(ctx context.Context, what string, done func() bool) error {
	tick := time.Tick(20 * time.Millisecond)
	for ctx.Err() == nil {
		if done() {
			return nil
		}
		<-tick
	}
	return fmt.Errorf("waiting for %s: %w; -v shows raft's log, and a slow host may need a longer -heartbeat", what, ctx.Err())
}
