// Bench compares Sluice with other ways to move bytes between two processes.
//
//	make bench                Sluice and UCX on shared memory; Go's TCP, gRPC and net/rpc on loopback
//	make bench-rdma           Sluice on Soft-RoCE in the lab's VM, UCX, rsocket and raw verbs
//
// Both install UCX in build/ucx with micromamba. Without it, "go run ./bench" gives the other rows.
//
// Every round runs each contender once, in fresh processes and in an order that
// rotates, and the table gives medians over the rounds. Compare figures within
// one run only.
//
// The rows sluice-tcp, sluice-sluice, sluice-shm and sluice-rdma are named for the network
// that they dial. For a figure of speed, the first two ask for their transport before they
// start, and fail unless it is the fabric. On iWARP, leave sluice-tcp out. For what
// short and quiet connections cost they never ask, since that makes a connection join.
//
// The rows sluice-msg-* use the message API where those use the stream: one message for
// each round trip or write. Those with "batch" send and receive up to 64 in a call, and
// their percentiles are of a call's time divided among them.
//
// These groups of workloads run only on request:
//
//	-workloads sizes -charts DIR   latency and throughput by message size, drawn as SVG
//	-workloads blocks              batches of 256 scattered blocks, beside writev and readv, or ib_read_bw and ib_write_bw
//	-workloads quiet               CPU time of a request, at 100 a second
//	-workloads join                how soon a quiet connection that turns busy is on its fast path
//	-workloads scale               what idle connections cost
//	-workloads memory              resident memory on up to 10,000 connections, idle and lightly loaded
//	-workloads service             calls of mixed sizes, handlers that work or sleep, and an open-loop load
//	-workloads threshold           on RDMA, READ against streaming, to choose rpc.Config.ReadThreshold
//	-workloads wait                round trips under CPU quotas, GOMAXPROCS=1 and SLUICE_POLL=never
//	-workloads fanin               2,000 writers on one connection, beside one writer
//
// To see what a change costs, let another revision of the library take turns too:
//
//	go run ./bench -against HEAD~1
//	make bench-rdma AGAINST=HEAD~1
//
// That builds today's benchmark against the revision's library.
//
// Between two hosts, copy the executable to the other one and start it through ssh:
//
//	bench -fabric rdma -host 10.1.0.2 -remote 'ssh 10.1.0.2 ./bench'
//
// To add a workload or a contender, write a file whose init function appends to
// workloads or contenders.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"strings"
	"time"
)

type options struct {
	fabric, host, remote  string
	benchstat             bool
	charts, ucx           string
	connections           int
	workloads, contenders *regexp.Regexp
	rounds, scaleRounds   int
	against, buildOnly    string
	// baseline is the build that against names, once run has prepared it.
	baseline *baseline
	duration time.Duration
	// Folders for CPU profiles; empty means none.
	clientProfiles, serverProfiles string
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("bench: ")
	runIfChild()
	opts, err := parseFlags(os.Args[1:], os.Stderr)
	if err == nil {
		err = run(context.Background(), opts, os.Stdout, os.Stderr)
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		log.Fatal(err)
	}
}

func parseFlags(args []string, usage io.Writer) (*options, error) {
	o := &options{workloads: regexp.MustCompile(""), contenders: regexp.MustCompile("")}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(usage)
	flags.StringVar(&o.fabric, "fabric", fabricSHM, "shm or rdma")
	flags.StringVar(&o.host, "host", "", "the `address` that the server listens on (default 127.0.0.1, or $RDMA_ADDR on rdma)")
	flags.TextVar(o.workloads, "workloads", o.workloads, "run the workloads that match this `regexp` (default all but join, quiet, scale, blocks-*, fanin-*, memory-*, service-*, sizes-*, threshold-* and wait-*): "+workloadNames())
	flags.TextVar(o.contenders, "contenders", o.contenders, "run the contenders that match this `regexp`")
	flags.StringVar(&o.remote, "remote", "", "the `command` that runs this program on the server's host")
	flags.BoolVar(&o.benchstat, "benchstat", false, "print each round, for benchstat -col /contender")
	flags.StringVar(&o.charts, "charts", "", "draw the round trips and writes by size in this `folder`")
	flags.StringVar(&o.ucx, "ucx", "build/ucx", "the `folder` that UCX is installed in")
	flags.IntVar(&o.connections, "connections", 10000, "the most connections of the scale and memory workloads")
	flags.IntVar(&o.rounds, "rounds", 5, "how many times to run each contender; with -against, the default is 10")
	flags.IntVar(&o.scaleRounds, "scale-rounds", 1, "how many times to repeat the scale and memory workloads; with -against, the default is 3")
	flags.StringVar(&o.against, "against", "", "also run Sluice as of this git `revision`, or from this file made by -build-only")
	flags.StringVar(&o.buildOnly, "build-only", "", "write the build for -against to this `file`, and run nothing")
	flags.DurationVar(&o.duration, "duration", 0, "the length of one measurement (default 500ms, or 2s on rdma)")
	flags.StringVar(&o.clientProfiles, "profile-client", "", "write the client's CPU profiles to this `folder`")
	flags.StringVar(&o.serverProfiles, "profile-server", "", "write the server's CPU profiles to this `folder`")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if o.against != "" {
		given := map[string]bool{}
		flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
		if !given["rounds"] {
			o.rounds = 10
		}
		if !given["scale-rounds"] {
			o.scaleRounds = 3
		}
	}

	host, duration := "127.0.0.1", 500*time.Millisecond
	if o.fabric == fabricRDMA {
		host, duration = os.Getenv("RDMA_ADDR"), 2*time.Second
	}
	if o.host == "" {
		o.host = host
	}
	if o.duration == 0 {
		o.duration = duration
	}
	switch {
	case flags.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q; choose workloads with -workloads", flags.Arg(0))
	case o.fabric != fabricSHM && o.fabric != fabricRDMA:
		return nil, fmt.Errorf("-fabric is shm or rdma, not %q", o.fabric)
	case o.host == "":
		return nil, errors.New("-fabric rdma needs -host with a local device's address; without a device, run make bench-rdma")
	case o.rounds < 1 || o.scaleRounds < 1 || o.duration < 0 || o.connections < 10:
		return nil, errors.New("-rounds, -scale-rounds and -duration must be positive, and -connections at least 10")
	case o.remote != "" && strings.TrimSpace(o.remote) == "":
		return nil, errors.New("-remote needs a command, such as 'ssh HOST ./bench'")
	case o.against != "" && o.remote != "":
		return nil, errors.New("-against runs on one host, so it does not go with -remote")
	case o.buildOnly != "" && o.against == "":
		return nil, errors.New("-build-only needs -against with a revision")
	}
	return o, nil
}
