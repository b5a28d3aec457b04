// Raft runs a hashicorp/raft cluster on Sluice. Three nodes elect a leader and
// replicate writes. A follower is replaced by an empty node, which installs a
// snapshot. Then the leader is lost, and the other two go on. Only stream.go
// differs from a program on TCP.
//
//	go run ./examples/raft
//	go run ./examples/raft -network rdma -host 10.1.0.5
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/hashicorp/raft"

	"github.com/sluice-rdma/sluice/conn"
)

type settings struct {
	network, host string
	heartbeat     time.Duration
	raftLog       io.Writer
}

func main() {
	log.SetFlags(0)
	s := settings{raftLog: io.Discard}
	flag.StringVar(&s.network, "network", "tcp", `"tcp" lets Sluice choose; "rdma" or "shm" demands that transport`)
	flag.StringVar(&s.host, "host", "127.0.0.1", "a local address to listen on")
	flag.DurationVar(&s.heartbeat, "heartbeat", time.Second, "how long a leader may be silent before an election")
	verbose := flag.Bool("v", false, "print raft's own log")
	flag.Parse()
	if *verbose {
		s.raftLog = os.Stderr
	}
	if err := run(context.Background(), s, os.Stdout); err != nil {
		log.Fatal("raft: ", err)
	}
}

func run(ctx context.Context, s settings, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	c := &cluster{settings: s, written: map[string][]byte{}}
	defer func() { err = errors.Join(err, c.stop()) }()
	for _, step := range []func(context.Context, *cluster) (string, error){elect, replicate, replaceFollower, loseLeader, replicate} {
		summary, err := step(ctx, c)
		if err != nil {
			return err
		}
		fmt.Fprintln(out, summary)
	}
	// A connection starts on TCP, and a quiet one stays there.
	totals := conn.ReadTotals().Transports
	for _, transport := range []conn.Transport{conn.RDMA, conn.SHM, conn.TCP} {
		if sum := totals[transport]; sum.BytesWritten >= 1<<10 {
			fmt.Fprintf(out, "Sent %d KiB over %v.\n", sum.BytesWritten>>10, transport)
		}
	}
	return nil
}

func elect(ctx context.Context, c *cluster) (string, error) {
	var members raft.Configuration
	for range 3 {
		n, err := c.start()
		if err != nil {
			return "", err
		}
		members.Servers = append(members.Servers, raft.Server{ID: n.id, Address: n.addr})
	}
	// One node is told of the members, and the others learn of them through Sluice.
	if err := c.nodes[0].raft.BootstrapCluster(members).Error(); err != nil {
		return "", err
	}
	leader, err := c.leader(ctx)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%d nodes elected %s.", len(c.nodes), leader.id), nil
}

func replicate(ctx context.Context, c *cluster) (string, error) {
	for range writesPerStep {
		if err := c.write(ctx); err != nil {
			return "", err
		}
	}
	if err := c.agree(ctx); err != nil {
		return "", err
	}
	return fmt.Sprintf("%d nodes hold the same %d values.", len(c.nodes), len(c.written)), nil
}

func replaceFollower(ctx context.Context, c *cluster) (string, error) {
	// Every node drops the start of its log, so whichever leads must send a snapshot.
	for _, n := range c.nodes {
		if err := n.raft.Snapshot().Error(); err != nil {
			return "", fmt.Errorf("taking a snapshot on %s: %w", n.id, err)
		}
	}
	leader, err := c.leader(ctx)
	if err != nil {
		return "", err
	}
	old := c.nodes[0]
	if old == leader {
		old = c.nodes[1]
	}
	fresh, err := c.start()
	if err != nil {
		return "", err
	}
	if err := c.kill(old); err != nil {
		return "", err
	}
	if err := c.submit(ctx, func(r *raft.Raft) raft.Future { return r.RemoveServer(old.id, 0, 0) }); err != nil {
		return "", err
	}
	if err := c.submit(ctx, func(r *raft.Raft) raft.Future { return r.AddVoter(fresh.id, fresh.addr, 0, 0) }); err != nil {
		return "", err
	}
	// A node that holds a later write also knows of the new members, and so may vote.
	if err := c.write(ctx); err != nil {
		return "", err
	}
	if err := c.agree(ctx); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s replaced %s, and got %d values from a snapshot.", fresh.id, old.id, fresh.store.restored.Load()), nil
}

func loseLeader(ctx context.Context, c *cluster) (string, error) {
	lost, err := c.leader(ctx)
	if err != nil {
		return "", err
	}
	if err := c.kill(lost); err != nil {
		return "", err
	}
	leader, err := c.leader(ctx)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("The leader %s was lost, and %d nodes elected %s.", lost.id, len(c.nodes), leader.id), nil
}
