//go:build linux && cgo && (amd64 || arm64)

package ibv

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func goWithoutCgo(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.Command("go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", args, err, out)
	}
	return string(out)
}

func TestBuildWithoutCgoIsStaticAndNamesTheTag(t *testing.T) {
	t.Parallel()
	if deps := goWithoutCgo(t, "list", "-deps", "../../..."); strings.Contains(deps, "purego") {
		t.Error("the module imports purego without the tag")
	}
	program := filepath.Join(t.TempDir(), "open")
	goWithoutCgo(t, "build", "-o", program, "./testdata/open")
	file, err := elf.Open(program)
	must(t, err)
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP || p.Type == elf.PT_DYNAMIC }) {
		t.Error("the program is dynamic")
	}
	out, err := exec.Command(program).Output()
	if must(t, err); !strings.Contains(string(out), "-tags sluice_purego") {
		t.Errorf("the error is %q", out)
	}
}

func TestBuildWithTheTagLoadsTheLibraries(t *testing.T) {
	t.Parallel()
	needHeaders(t) // which come with the libraries
	if out := goWithoutCgo(t, "run", "-tags", "sluice_purego", "./testdata/open"); out != "<nil>" {
		t.Errorf("the error is %q", out)
	}
}
