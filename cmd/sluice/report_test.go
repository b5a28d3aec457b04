package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func expectIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in\n%s", part, text)
		}
	}
}

func expectInFile(t *testing.T, name string, parts ...string) string {
	t.Helper()
	text := string(must[[]byte](t)(os.ReadFile(name)))
	expectIn(t, text, parts...)
	return text
}

func TestPerfReport(t *testing.T) {
	t.Setenv("SLUICE_RDMA_TOS", "104")
	t.Setenv("API_TOKEN", "hidden")
	h, file := thisHost(), filepath.Join(t.TempDir(), "report.md")
	if !testenv.InVM() {
		h = hostOn(softProvider(t))
	}
	log, served := new(sharedLog), make(chan error, 1)
	go func() {
		served <- perf(t.Context(), []string{"--listen", "rdma://" + testenv.RDMA().AnyPort()}, console{log, log}, h)
	}()
	t.Cleanup(func() { must[any](t)(nil, <-served) })
	address := "rdma://" + log.await(t, `listening on (\S+) `)[1]
	var out bytes.Buffer
	err := perf(t.Context(), []string{"--json", "--report", file, "--time=1ms", "--sizes=8", address}, console{&out, io.Discard}, h)
	var got perfOutput
	if err := errors.Join(err, json.Unmarshal(out.Bytes(), &got)); err != nil || len(got.Results) != 1 || got.Server == nil || len(got.Checks) != 2*len(trials) {
		t.Fatalf("%v\n%s", err, &out)
	}
	got.Checks.expect(t, "class", good, "DSCP 26, tos 0x68) at the listener")
	text := expectInFile(t, file, "## The client's host", "## The server's host", `SLUICE_RDMA_TOS="104"`, "kernel ", "waiting ",
		"ok    server key revoked", "server register 1 MiB", "buffer READ", "round trips", "software RDMA")
	if strings.Contains(text, "hidden") {
		t.Error(text)
	}
}

func TestSharedMemoryHasNoDeviceToCheck(t *testing.T) {
	if testenv.InVM() || runtime.GOOS != "linux" {
		t.Skip("it dials shm")
	}
	code, out, log := sluice(t.Context(), "perf", "--check", "--time=1ms", "--sizes=8", start(t, "perf", "--listen", "127.0.0.1:0"))
	if expectIn(t, out, "The server's host", "not checked, because shm uses none"); code != 0 {
		t.Errorf("exit code %d\n%s", code, log)
	}
}

func TestReportThatCannotBeWrittenFailsAtOnce(t *testing.T) {
	file := filepath.Join(t.TempDir(), "missing", "report.md")
	for _, command := range []string{"doctor", "perf"} {
		if code, out, log := sluice(t.Context(), command, "--report", file, "tcp://127.0.0.1:0"); code != 1 || out != "" || !strings.Contains(log, "cannot write the report") {
			t.Errorf("%s: exit code %d\n%s%s", command, code, out, log)
		}
	}
}

func TestChecksGetOnlyTheServersTransports(t *testing.T) {
	file := filepath.Join(t.TempDir(), "report.md")
	address := start(t, "perf", "--listen", "tcp://127.0.0.1:0")
	if code, out, log := sluice(t.Context(), "perf", "--report", file, "--time=1ms", "--sizes=8", address); code != 1 {
		t.Errorf("exit code %d\n%s%s", code, out, log)
	}
	expectInFile(t, file, "reached only by tcp", "it listens on [tcp], and not on rdma", "as above", "## The server's host")
}

func TestAServersFindingsAreSafeToPrint(t *testing.T) {
	s := survey{Kernel: "a\x1b[0m\nb", Checks: findings{{"\x1b", "\x1b", "\x1b"}}}
	m := measurements{Timings: []timing{{Verb: "\x1b"}}}
	if text := s.facts() + s.Checks.text() + m.text(); strings.Contains(text, "\x1b") || !strings.Contains(text, "a?[0m?b") {
		t.Errorf("%q", text)
	}
}
