package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A tool is a contender that is an executable with a server and a client mode.
// Its CPU time is not reported: its set-up, which spins, cannot be told apart.
type tool struct {
	debianPackage string
	// commands returns the two command lines that perform about n operations.
	commands func(t trial, port string, n int) (server, client []string, err error)
	// isolated puts both ends in a network namespace of their own, with only loopback.
	isolated bool
	// listening is a command that lists each listener with its host:port.
	listening []string
	// parse reads the client's output.
	parse func(w *workload, output string) (sample, error)
	// hangsOnRXE, if set, picks the workloads that are known never to end on Soft-RoCE.
	hangsOnRXE func(*workload) bool

	hung  []*workload           // those that have run out of time, which get no further round
	means map[*workload]float64 // from the latest run, to size the next
}

// errStalled marks a tool that is missing, or that neither finished nor failed.
var errStalled = errors.New("no result")

// pilotOperations is the length of a tool's shortest run. It is bounded in bytes
// too, or large messages on a slow fabric would pass for a stall.
func pilotOperations(w *workload) int { return min(200, 32<<20/w.size) }

// meanOnly returns a sample in which all else is unknown.
func meanOnly(mean float64) sample {
	unknown := math.NaN()
	return sample{mean, unknown, unknown, unknown, unknown, unknown}
}

func (x *tool) measure(ctx context.Context, t trial) (sample, error) {
	switch {
	case x.hangsOnRXE != nil && x.hangsOnRXE(t.workload) && os.Getenv("VM_FABRIC") == "rxe":
		return sample{}, fmt.Errorf("%w: it is known to hang on Soft-RoCE", errStalled)
	case slices.Contains(x.hung, t.workload):
		return sample{}, fmt.Errorf("%w: it hung in an earlier round", errStalled)
	}
	if x.means[t.workload] == 0 {
		s, err := x.runOnce(ctx, t, pilotOperations(t.workload))
		if err == nil && t.fabric == fabricSHM { // so short a run is mostly its start
			s, err = x.runOnce(ctx, t, operationsIn(t.duration, s.mean))
		}
		if err != nil {
			return sample{}, err
		}
		if x.means == nil {
			x.means = map[*workload]float64{}
		}
		x.means[t.workload] = s.mean
	}
	s, err := x.runOnce(ctx, t, max(pilotOperations(t.workload), operationsIn(t.duration, x.means[t.workload])))
	if err == nil {
		x.means[t.workload] = s.mean
	}
	return s, err
}

func (x *tool) runOnce(ctx context.Context, t trial, n int) (sample, error) {
	port, err := freePort(t.host)
	if err != nil {
		return sample{}, err
	}
	serverArgs, clientArgs, err := x.commands(t, port, n)
	if err != nil {
		return sample{}, err
	}
	limit := 20*time.Second + 5*t.duration
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w from %s in %v", errStalled, t.contender.name, limit))
	defer cancel()

	if x.isolated {
		serverArgs = append([]string{"unshare", "--map-root-user", "--net", "sh", "-c", `ip link set lo up && exec "$@"`, "sh"}, serverArgs...)
	}
	var serverOutput bytes.Buffer
	server := exec.CommandContext(ctx, serverArgs[0], serverArgs[1:]...)
	server.Stdout, server.Stderr = &serverOutput, &serverOutput
	if err := server.Start(); err != nil {
		return sample{}, fmt.Errorf("%w (%w); install %s", errStalled, err, x.debianPackage)
	}
	exited := make(chan struct{})
	go func() {
		// The client's result decides; the server's output explains a failure.
		_ = server.Wait()
		close(exited)
	}()

	var enter []string
	if x.isolated {
		enter = []string{"nsenter", "--target", strconv.Itoa(server.Process.Pid), "--user", "--net", "--preserve-credentials"}
	}
	var output []byte
	err = x.awaitListener(ctx, enter, port, exited)
	if err == nil {
		clientArgs = slices.Concat(enter, clientArgs)
		output, err = exec.CommandContext(ctx, clientArgs[0], clientArgs[1:]...).CombinedOutput()
	}
	cause := context.Cause(ctx)
	cancel()
	<-exited
	if err != nil && cause != nil {
		x.hung = append(x.hung, t.workload)
		return sample{}, cause
	}
	var s sample
	if err == nil {
		s, err = x.parse(t.workload, string(output))
	}
	if err != nil {
		return sample{}, fmt.Errorf("%s: %w\nclient: %s\nserver: %s", strings.Join(clientArgs, " "), err, output, &serverOutput)
	}
	return s, nil
}

// awaitListener watches the kernel's table, because the tools print nothing
// when they are ready and would take a probing connection for their client.
func (x *tool) awaitListener(ctx context.Context, enter []string, port string, exited <-chan struct{}) error {
	list := slices.Concat(enter, x.listening)
	for {
		table, err := exec.CommandContext(ctx, list[0], list[1:]...).Output()
		// A namespace cannot be entered until the server has made it.
		if err != nil && (!x.isolated || errors.Is(err, exec.ErrNotFound)) {
			return fmt.Errorf("%s (from iproute2 and util-linux): %w", strings.Join(list, " "), err)
		}
		for line := range strings.Lines(string(table)) {
			if strings.Contains(line, "LISTEN") && strings.Contains(line, ":"+port+" ") {
				return nil
			}
		}
		select {
		case <-exited:
			return errors.New("the server exited before it listened")
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// freePort also proves that host is local, before any tool is sent to it.
func freePort(host string) (string, error) {
	l, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return "", err
	}
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port), l.Close()
}

// resultUnder finds the heading line that ends with the given columns, and
// returns the fields of the line below. Spacing in the heading is ignored.
func resultUnder(output, heading string, columns int) ([]string, error) {
	lines := strings.Split(output, "\n")
	for i, line := range lines[:len(lines)-1] {
		if !strings.HasSuffix(strings.Join(strings.Fields(line), " "), heading) {
			continue
		}
		if fields := strings.Fields(lines[i+1]); len(fields) == columns {
			return fields, nil
		}
	}
	return nil, fmt.Errorf("found no result of %d columns under %q", columns, heading)
}

func positive(field string) (float64, error) {
	v, err := strconv.ParseFloat(field, 64)
	if err == nil && v == 0 { // perftest prints that when it distrusts the clock
		return 0, fmt.Errorf("%w: it measured nothing", errStalled)
	}
	if err != nil || !(v > 0) || math.IsInf(v, 0) {
		return 0, fmt.Errorf("the result %q is not a positive number", field)
	}
	return v, nil
}
