package sluice

import (
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const module = "github.com/sluice-rdma/sluice"

// layers lists the library from the top down. A package may import only from
// the rows below its own.
var layers = [][]string{
	{"netpollconn", "rpc", "cm"},
	{"conn", "rcqp"},
	{"internal/message"},
	{"internal/stream", "internal/desk", "internal/vector"},
	{"internal/rc"},
	{"internal/setup"},
	{"internal/link"},
	{"mempool", "device"},
	{"internal/remote", "internal/ring"},
	{"internal/backend", "internal/path"},
	{"internal/pool", "internal/probe", "internal/poller"},
	{"internal/ibv", "internal/socket"},
	{"internal/verbs"},
	{"internal/coarse", "internal/fault", "internal/fifo", "internal/fdwatch", "internal/hostaddr", "internal/limits", "internal/prefetch", "internal/race", "internal/release", "internal/wire"},
	{"internal/bulk"},
}

// testSupport lists the packages that exist for tests. They may import any
// layer, and no layer may import them.
var testSupport = []string{"internal/faulty", "internal/linktest", "internal/softqp", "internal/testenv"}

// only lists, for the packages at the top, all the internal ones that they may import.
var only = map[string][]string{
	"rpc":         {"internal/backend", "internal/stream", "internal/rc", "internal/remote", "internal/vector", "internal/coarse", "internal/fault", "internal/fifo", "internal/limits"},
	"rcqp":        {"internal/message", "internal/rc"},
	"netpollconn": {"internal/stream", "internal/rc", "internal/pool", "internal/fifo"},
}

const cgoPackage = "internal/ibv"

func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(row []string) bool { return slices.Contains(row, pkg) })
}

func under(pkg string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool {
		return pkg == root || strings.HasPrefix(pkg, root+"/")
	})
}

// checkImport judges one import of a file, named by its path in the repository.
func checkImport(file, imported string) error {
	pkg := path.Dir(file)
	if imported == "C" && !under(pkg, cgoPackage) {
		return fmt.Errorf("%s uses cgo, which belongs in %s", file, cgoPackage)
	}
	target, ours := strings.CutPrefix(imported, module+"/")
	switch {
	case !ours:
	case pkg == "bench/count": // which runs on the software queue pair
	case under(pkg, "bench", "examples", "prometheus"):
		if under(target, "internal") {
			return fmt.Errorf("%s imports %s, but may use public packages only", file, target)
		}
	case strings.HasSuffix(file, "_test.go"), under(pkg, "cmd"), under(pkg, testSupport...):
	case layerOf(pkg) < 0:
		return fmt.Errorf("%s is in no layer; add it to imports_test.go", pkg)
	case only[pkg] != nil && under(target, "internal") && !slices.Contains(only[pkg], target):
		return fmt.Errorf("%s imports %s, but must go through the stream", file, target)
	case layerOf(target) <= layerOf(pkg):
		return fmt.Errorf("%s imports %s, which is not in a layer below it", file, target)
	}
	return nil
}

// The files are parsed one by one, so that build constraints hide none of them.
func TestImportsRunDownward(t *testing.T) {
	checked := 0
	err := filepath.WalkDir(".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name = filepath.ToSlash(name)
		if entry.IsDir() {
			if name == "build" || entry.Name() == "testdata" || name != "." && entry.Name()[0] == '.' {
				return filepath.SkipDir
			}
			return nil
		}
		switch path.Ext(name) {
		case ".c", ".h":
			if !under(name, cgoPackage) {
				t.Errorf("%s is C, which belongs in %s", name, cgoPackage)
			}
		case ".go":
			file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ImportsOnly)
			if err != nil {
				return err
			}
			for _, spec := range file.Imports {
				imported, err := strconv.Unquote(spec.Path.Value)
				if err != nil {
					return err
				}
				if err := checkImport(name, imported); err != nil {
					t.Error(err)
				}
				checked++
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	if checked == 0 {
		t.Fatal("found no import to check")
	}
}

func TestImportRules(t *testing.T) {
	for _, c := range []struct {
		file, imported string
		allowed        bool
	}{
		{"conn/a.go", module + "/internal/verbs", true},
		{"conn/a.go", module + "/rpc", false},
		{"rpc/a.go", module + "/internal/link", false},
		{"rpc/a.go", module + "/internal/verbs", false},
		{"rpc/a.go", module + "/internal/pool", false},
		{"conn/a.go", module + "/internal/testenv", false},
		{"conn/a_test.go", module + "/internal/testenv", true},
		{"internal/ring/a.go", module + "/internal/link", false},
		{"internal/unlisted/a.go", module + "/internal/verbs", false},
		{"internal/ibv/a.go", "C", true},
		{"internal/ring/a.go", "C", false},
		{"examples/quickstart/a.go", module + "/conn", true},
		{"bench/a_test.go", module + "/internal/verbs", false},
		{"prometheus/a.go", module + "/conn", true},
		{"prometheus/a.go", module + "/internal/pool", false},
	} {
		if err := checkImport(c.file, c.imported); (err == nil) != c.allowed {
			t.Errorf("%s importing %s: got %v, want allowed = %v", c.file, c.imported, err, c.allowed)
		}
	}
}
