package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
)

// A program's server is a child. It prints its address, answers each request byte
// on its standard input with its usage, and exits when that input ends. The
// exchange is binary so that it adds no allocation to the count.
const (
	requestBegin  = 'b' // the measured pass is about to start
	requestEnd    = 'e' // it is over
	requestSettle = 's' // collect garbage, and count memory too
)

type serverProcess struct {
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout io.Reader
	addr   string
	buf    [usageSize]byte
}

func startServer(ctx context.Context, t trial) (*serverProcess, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	s := &serverProcess{cmd: command(ctx, append(t.groups.Server.enter(), self)...)}
	if t.remote != "" {
		s.cmd = command(ctx, strings.Fields(t.remote)...)
	}
	s.stdin, err = s.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	s.stdout, err = s.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := s.cmd.Start(); err != nil {
		return nil, err
	}
	_, _ = s.stdin.Write(t.complete(childSpec{Role: roleServer})) // a failure shows next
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
	u, err := ownUsage(request == requestSettle)
	u.add(s.buf[:])
	return u, err
}

func (s *serverProcess) stop() error {
	if err := errors.Join(s.stdin.Close(), s.cmd.Wait()); err != nil {
		return fmt.Errorf("server process: %w", err)
	}
	return nil
}

func serveTrial(t trial) error {
	l, err := t.contender.program.serve(t.workload, t.host)
	if err != nil {
		return err
	}
	defer t.workload.setting.start()()
	fmt.Println(l.Addr())

	buf := make([]byte, usageSize)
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
			stopProfile, err = startProfile(t.profilePath(t.serverProfiles, "server"))
			if err != nil {
				return err
			}
		}
		u, err := ownUsage(request == requestSettle)
		if err != nil {
			return err
		}
		if _, err := os.Stdout.Write(u.append(buf[:0])); err != nil {
			return err
		}
		if request == requestEnd {
			if err := stopProfile(); err != nil {
				return err
			}
		}
	}
}
