// Bench compares Sluice with other ways to move bytes between two processes.
//
//	go run ./bench            Sluice on shared memory; Go's TCP, gRPC and net/rpc on loopback
//	make bench-rdma           Sluice on Soft-RoCE in the lab's VM, rsocket and raw verbs
//
// Every round runs each contender once, in fresh processes and in an order that
// rotates, and the table gives medians over the rounds. Compare figures within
// one run only.
//
// Three groups of workloads run only on request:
//
//	-workloads sizes -charts DIR   latency and throughput by message size, drawn as SVG
//	-workloads scale               what idle connections cost
//	-workloads threshold           READ against streaming, to choose rpc.Config.ReadThreshold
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
	charts                string
	crowd                 int
	workloads, contenders *regexp.Regexp
	rounds                int
	duration              time.Duration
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
	flags.TextVar(o.workloads, "workloads", o.workloads, "run the workloads that match this `regexp` (default all but scale, sizes-* and threshold-*): "+workloadNames())
	flags.TextVar(o.contenders, "contenders", o.contenders, "run the contenders that match this `regexp`")
	flags.StringVar(&o.remote, "remote", "", "the `command` that runs this program on the server's host")
	flags.BoolVar(&o.benchstat, "benchstat", false, "print each round, for benchstat -col /contender")
	flags.StringVar(&o.charts, "charts", "", "draw the round trips and writes by size in this `folder`")
	flags.IntVar(&o.crowd, "connections", 10000, "the most idle connections of the scale workload")
	flags.IntVar(&o.rounds, "rounds", 5, "how many times to run each contender")
	flags.DurationVar(&o.duration, "duration", 0, "the length of one measurement (default 500ms, or 2s on rdma)")
	flags.StringVar(&o.clientProfiles, "profile-client", "", "write the client's CPU profiles to this `folder`")
	flags.StringVar(&o.serverProfiles, "profile-server", "", "write the server's CPU profiles to this `folder`")
	if err := flags.Parse(args); err != nil {
		return nil, err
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
	case o.rounds < 1 || o.duration < 0 || o.crowd < 10:
		return nil, errors.New("-rounds and -duration must be positive, and -connections at least 10")
	case o.remote != "" && strings.TrimSpace(o.remote) == "":
		return nil, errors.New("-remote needs a command, such as 'ssh HOST ./bench'")
	}
	return o, nil
}
