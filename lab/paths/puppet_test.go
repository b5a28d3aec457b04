//go:build linux

package paths

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// A puppet is a process with no privilege that a test can freeze, kill or put in a namespace.
// It answers each line of its input with one, and exits at an error. play_test.go has its verbs.
type puppet struct {
	t       *testing.T
	cmd     *exec.Cmd
	orders  io.Writer
	answers *bufio.Reader
}

// noSHM is the environment of a puppet that stands for another host.
var noSHM = []string{"SLUICE_TRANSPORTS=rdma,tcp"}

// startPuppet takes the name of a network namespace, or "" for the first.
func startPuppet(t *testing.T, namespace string, env ...string) *puppet {
	// It may have no way to the program's folder, so it gets the file.
	const nobody, program = 65534, "/proc/self/fd/3"
	file, err := os.Open(os.Args[0])
	must(t, err)
	defer file.Close()
	cmd := exec.Command(program)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	if namespace != "" {
		cmd = exec.Command("nsenter", "--net=/run/netns/"+namespace, fmt.Sprint("--setuid=", nobody), fmt.Sprint("--setgid=", nobody), program)
	}
	cmd.Dir, cmd.ExtraFiles = "/", []*os.File{file}
	cmd.Env, cmd.Stderr = append(append(os.Environ(), roleVariable+"=puppet"), env...), os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	must(t, errors.Join(inErr, outErr, cmd.Start()))
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return &puppet{t, cmd, in, bufio.NewReader(out)}
}

func (p *puppet) tell(words ...any) {
	p.t.Helper()
	_, err := fmt.Fprintln(p.orders, words...)
	must(p.t, err)
}

func (p *puppet) answer() string {
	p.t.Helper()
	defer time.AfterFunc(testenv.Patience, func() { _ = p.cmd.Process.Signal(syscall.SIGQUIT) }).Stop()
	line, err := p.answers.ReadString('\n')
	if err != nil || strings.HasPrefix(line, "error") {
		p.t.Fatalf("the puppet said %q (%v)", line, err)
	}
	return strings.TrimSpace(line)
}

func (p *puppet) do(words ...any) string {
	p.t.Helper()
	p.tell(words...)
	return p.answer()
}

func (p *puppet) freeze() {
	must(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
	must(p.t, err)
}

func (p *puppet) thaw() { must(p.t, p.cmd.Process.Signal(syscall.SIGCONT)) }
