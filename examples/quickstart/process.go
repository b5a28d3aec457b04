package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
)

// A serverProcess is this program, run again with -server.
type serverProcess struct {
	cmd                          *exec.Cmd
	stdin                        io.Closer
	sluiceAddr, tcpAddr, rpcAddr string
}

// startServer returns when the server is listening.
func startServer() (*serverProcess, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	s := &serverProcess{cmd: exec.Command(self, "-server", "-network", *network, "-host", *host)}
	s.cmd.Stderr = os.Stderr
	s.stdin, err = s.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := s.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := s.cmd.Start(); err != nil {
		return nil, err
	}
	if _, err := fmt.Fscanln(stdout, &s.sluiceAddr, &s.tcpAddr, &s.rpcAddr); err != nil {
		return nil, fmt.Errorf("the server did not start: %w", errors.Join(s.stop(), err))
	}
	return s, nil
}

func (s *serverProcess) stop() error {
	return errors.Join(s.stdin.Close(), s.cmd.Wait())
}
