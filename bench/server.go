package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"time"
)

// A program's server is this executable, started again with a serverSpec in
// serverVariable. It prints its address, answers each request byte on its
// standard input with its usage, and exits when that input ends. The exchange
// is binary so that it adds no allocation to the count.
const (
	serverVariable = "SLUICE_BENCH_SERVER"

	requestBegin = 'b' // the measured pass is about to start
	requestEnd   = 'e' // it is over
)

type serverSpec struct {
	Fabric, Contender, Workload, Host, Profile string
}

type serverProcess struct {
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout io.Reader
	addr   string
	buf    [16]byte
}

func startServer(ctx context.Context, t trial) (*serverProcess, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	spec, err := json.Marshal(serverSpec{t.fabric, t.contender.name, t.workload.name, t.host, t.profilePath(t.serverProfiles, "server")})
	if err != nil {
		return nil, err
	}
	s := &serverProcess{cmd: exec.CommandContext(ctx, self)}
	s.cmd.Env = append(os.Environ(), serverVariable+"="+string(spec))
	s.cmd.Stderr = os.Stderr
	if s.stdin, err = s.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if s.stdout, err = s.cmd.StdoutPipe(); err != nil {
		return nil, err
	}
	if err := s.cmd.Start(); err != nil {
		return nil, err
	}
	if _, err := fmt.Fscanln(s.stdout, &s.addr); err != nil {
		return nil, fmt.Errorf("the server did not start: %w", errors.Join(s.stop(), err))
	}
	return s, nil
}

// usageOfBoth adds the server's usage to this process's.
func (s *serverProcess) usageOfBoth(request byte) (usage, error) {
	s.buf[0] = request
	if _, err := s.stdin.Write(s.buf[:1]); err != nil {
		return usage{}, fmt.Errorf("asking for the server's usage: %w", err)
	}
	if _, err := io.ReadFull(s.stdout, s.buf[:]); err != nil {
		return usage{}, fmt.Errorf("reading the server's usage: %w", err)
	}
	u, err := ownUsage()
	u.cpu += time.Duration(binary.LittleEndian.Uint64(s.buf[:]))
	u.allocs += binary.LittleEndian.Uint64(s.buf[8:])
	return u, err
}

func (s *serverProcess) stop() error {
	if err := errors.Join(s.stdin.Close(), s.cmd.Wait()); err != nil {
		return fmt.Errorf("server process: %w", err)
	}
	return nil
}

// serveIfChild does not return in a process that startServer started.
func serveIfChild() {
	spec := os.Getenv(serverVariable)
	if spec == "" {
		return
	}
	if err := serveChild(spec); err != nil {
		log.Fatal("server: ", err)
	}
	os.Exit(0)
}

func serveChild(encoded string) error {
	var spec serverSpec
	if err := json.Unmarshal([]byte(encoded), &spec); err != nil {
		return fmt.Errorf("%s: %w", serverVariable, err)
	}
	w := slices.IndexFunc(workloads, func(w *workload) bool { return w.name == spec.Workload })
	c := slices.IndexFunc(contenders, func(c *contender) bool {
		return c.name == spec.Contender && c.fabric == spec.Fabric && c.program != nil
	})
	if w < 0 || c < 0 {
		return fmt.Errorf("%s names no known workload and contender; unset it", serverVariable)
	}
	l, err := contenders[c].program.serve(workloads[w], spec.Host)
	if err != nil {
		return err
	}
	defer l.Close()
	fmt.Println(l.Addr())
	return answerRequests(spec.Profile)
}

func answerRequests(profile string) error {
	buf := make([]byte, 16)
	stopProfile := func() error { return nil }
	for {
		_, err := io.ReadFull(os.Stdin, buf[:1])
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		request := buf[0]
		if request == requestBegin {
			if stopProfile, err = startProfile(profile); err != nil {
				return err
			}
		}
		u, err := ownUsage()
		if err != nil {
			return err
		}
		binary.LittleEndian.PutUint64(buf, uint64(u.cpu))
		binary.LittleEndian.PutUint64(buf[8:], u.allocs)
		if _, err := os.Stdout.Write(buf); err != nil {
			return err
		}
		if request == requestEnd {
			if err := stopProfile(); err != nil {
				return err
			}
		}
	}
}
