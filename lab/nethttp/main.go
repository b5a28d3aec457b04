// Nethttp runs the tests of the installed Go's net/http on Sluice. It swaps their listeners
// and dialers through an overlay that it makes from Go's source, and fails unless their
// connections were on the ring. With -vm first, they run in lab/rdma-vm, and must be on RDMA.
// Its other arguments go to go test.
//
//	go run ./lab/nethttp
//	go run ./lab/nethttp -run TestServerTimeouts -count 20
//	VM_FABRIC=siw go run ./lab/nethttp -vm
package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

var packages = []string{"net/http", "net/http/httptest", "net/http/httputil"}

// excluded lists the tests that cannot pass, and why.
var excluded = map[string]string{
	"TestTransportEventTraceRealDNS": "it asks a DNS server",
	"TestLinuxSendfile":              "it expects a sendfile call on a socket, and its parent keeps a listener open that it never accepts from",
}

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal("nethttp: ", err)
	}
}

func run(args []string) error {
	goroot, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return fmt.Errorf("go env GOROOT: %w", err)
	}
	// Not under TMPDIR, which may be on a file system that the guest mounts over.
	build, err := filepath.Abs("build")
	if err := errors.Join(err, os.MkdirAll(build, 0o755)); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(build, "_nethttp-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	overlay, err := writeOverlay(strings.TrimSpace(string(goroot)), dir)
	dials := filepath.Join(dir, "dials")
	if err := errors.Join(err, os.WriteFile(dials, nil, 0o600)); err != nil {
		return err
	}

	want, env := "shm", []string{"NETHTTP_DIALS=" + dials}
	if len(args) > 0 && args[0] == "-vm" {
		vm := fmt.Sprintf("'%s/../lab/rdma-vm' env NETHTTP_DIALS=/run/out/dials", build)
		args = append([]string{"-exec", vm, "-p=1", "-timeout=30m"}, args[1:]...)
		want, env = "rdma", []string{"GOTMPDIR=" + dir, "VM_OUT=" + dir, "VM_TIMEOUT=1900"}
	}

	skipped := slices.Sorted(maps.Keys(excluded))
	for _, name := range skipped {
		fmt.Printf("excluded %s: %s\n", name, excluded[name])
	}
	cmd := exec.Command("go", slices.Concat([]string{
		"test", "-overlay", overlay, "-json", "-short", "-vet=off", "-count=1", "-timeout=5m", "-skip", "^(" + strings.Join(skipped, "|") + ")$",
	}, args, packages)...)
	cmd.Env, cmd.Stderr = append(slices.DeleteFunc(os.Environ(), disturbs), env...), os.Stderr
	events, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	return errors.Join(summarize(events), cmd.Wait(), checkDials(dials, want))
}

// disturbs reports whether an entry of the environment would send a test's traffic another way.
func disturbs(entry string) bool {
	name, _, _ := strings.Cut(strings.ToUpper(entry), "=")
	return strings.HasSuffix(name, "_PROXY") || name == "SLUICE_TRANSPORTS"
}

// summarize prints the output of what failed or never ended, and counts the top-level tests.
func summarize(events io.Reader) error {
	type test struct{ Package, Test string }
	output, counts := map[test]string{}, map[string]int{}
	decoder := json.NewDecoder(events)
	for decoder.More() {
		var e struct {
			test
			Action, Output string
		}
		if err := decoder.Decode(&e); err != nil {
			_, _ = io.Copy(io.Discard, events) // so that go test can end
			return err
		}
		output[e.test] += e.Output
		if e.Action == "pass" || e.Action == "skip" {
			delete(output, e.test)
		}
		if e.Test != "" && !strings.Contains(e.Test, "/") {
			counts[e.Action]++
		}
	}
	for _, t := range slices.SortedFunc(maps.Keys(output), func(a, b test) int { return cmp.Compare(a.Test, b.Test) }) {
		fmt.Print(output[t])
	}
	fmt.Printf("%d tests passed, %d failed, and %d skipped themselves\n", counts["pass"], counts["fail"], counts["skip"])
	return nil
}

// checkDials reads the lines that package swap has written.
func checkDials(file, want string) error {
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	counts, made := map[string]int{}, 0
	for line := range strings.Lines(string(text)) {
		counts[strings.TrimSpace(line)]++
		if strings.HasPrefix(line, "dialled") {
			made++
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		fmt.Printf("%6d %s\n", counts[kind], kind)
	}
	// This shows only that the tests were about the path. How many go by TCP is up to the scheduler: a
	// server that closes at once leaves no time to join, and a reader that is late sends its writer there.
	joined, byPath, byTCP := counts["dialled "+want], counts["closed, with most bytes by the path"], counts["closed, with most bytes by TCP"]
	if 2*joined <= made || byPath <= byTCP {
		return fmt.Errorf("%d of %d connections joined %s; it carried most bytes of %d, and TCP of %d", joined, made, want, byPath, byTCP)
	}
	return nil
}
