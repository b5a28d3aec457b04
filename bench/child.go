package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"time"
)

// A child is this executable, started again with childFlag. It reads a childSpec
// from its standard input, which also works through ssh.
const childFlag = "-child"

const (
	roleServer = "server"
	roleClient = "client" // it runs a trial, and prints the sample
	roleScale  = "scale"
	roleMemory = "memory"
	roleList   = "list" // it prints its catalog
)

type childSpec struct {
	Role, Fabric, Contender, Workload, Host, Remote string
	ClientProfiles, ServerProfiles                  string
	Duration                                        time.Duration
	Round, Rounds, Count, Burst                     int
	Groups                                          controlGroups
}

func (t trial) complete(s childSpec) []byte {
	s.Fabric, s.Contender, s.Workload, s.Host, s.Remote = t.fabric, t.contender.name, t.workload.name, t.host, t.remote
	s.ClientProfiles, s.ServerProfiles, s.Duration, s.Round, s.Rounds = t.clientProfiles, t.serverProfiles, t.duration, t.round, t.rounds
	s.Groups = t.groups
	if t.contender.current != nil {
		// The baseline knows the row by its plain name, so its profiles need a folder of their own.
		s.Contender = t.contender.current.name
		s.ClientProfiles, s.ServerProfiles = t.baseline.profiles(s.ClientProfiles), t.baseline.profiles(s.ServerProfiles)
	}
	line, _ := json.Marshal(s) // strings and numbers cannot fail
	return append(line, '\n')
}

func command(ctx context.Context, words ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, words[0], append(words[1:], childFlag)...)
	cmd.Stderr = os.Stderr
	return cmd
}

// inChild returns the output of a child that runs under the given command, if any.
func (t trial) inChild(ctx context.Context, under []string, s childSpec) ([]byte, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if t.contender.current != nil {
		self = t.baseline.executable
	}
	cmd := command(ctx, append(under, self)...)
	cmd.Stdin = bytes.NewReader(t.complete(s))
	return cmd.Output()
}

// onOneCore needs a new process, because Go counts its processors when it starts.
func (t trial) onOneCore(ctx context.Context) (s sample, err error) {
	status, _ := os.ReadFile("/proc/self/status")
	cpu := regexp.MustCompile(`Cpus_allowed_list:\s*(\d+)`).FindSubmatch(status)
	if cpu == nil {
		return s, errors.New("this workload needs Linux and taskset")
	}
	return t.inClient(ctx, "taskset", "-c", string(cpu[1]))
}

// inClient runs the trial with a child for its client.
func (t trial) inClient(ctx context.Context, under ...string) (s sample, err error) {
	out, err := t.inChild(ctx, under, childSpec{Role: roleClient})
	if err == nil {
		_, err = fmt.Sscan(string(out), &s.mean, &s.p50, &s.p99, &s.cpu, &s.allocs, &s.throttled)
	}
	return s, err
}

// runIfChild does not return in a child.
func runIfChild() {
	if len(os.Args) != 2 || os.Args[1] != childFlag {
		return
	}
	if err := runChild(context.Background()); err != nil {
		log.Fatal("child: ", err)
	}
	os.Exit(0)
}

func runChild(ctx context.Context) error {
	// Nothing follows the line until the child has answered it.
	line, err := bufio.NewReader(os.Stdin).ReadBytes('\n')
	var s childSpec
	if err := errors.Join(err, json.Unmarshal(line, &s)); err != nil {
		return err
	}
	if s.Role == roleList {
		return json.NewEncoder(os.Stdout).Encode(ownCatalog())
	}
	w := slices.IndexFunc(workloads, func(w *workload) bool { return w.name == s.Workload })
	c := slices.IndexFunc(contenders, func(c *contender) bool { return c.name == s.Contender && c.fabric == s.Fabric && c.program != nil })
	if w < 0 || c < 0 {
		return fmt.Errorf("%s or %s is unknown here; build both ends from one commit", s.Workload, s.Contender)
	}
	t := trial{&options{
		fabric: s.Fabric, host: s.Host, remote: s.Remote, duration: s.Duration, rounds: s.Rounds,
		clientProfiles: s.ClientProfiles, serverProfiles: s.ServerProfiles,
	}, workloads[w], contenders[c], s.Round, s.Groups}
	switch s.Role {
	case roleScale:
		return measureScale(ctx, t, s.Count, s.Burst)
	case roleMemory:
		return measureMemory(ctx, t, s.Count)
	case roleClient:
		sample, err := t.contender.program.measure(ctx, t)
		fmt.Println(sample.mean, sample.p50, sample.p99, sample.cpu, sample.allocs, sample.throttled)
		return err
	}
	return serveTrial(t)
}
