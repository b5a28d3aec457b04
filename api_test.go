package sluice

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite api.txt")

// Every line of api.txt is a promise, so a line that goes needs an upgrade step in CHANGELOG.md.
func TestListedAPI(t *testing.T) {
	trackSources(t)
	found := exportedAPI(t, "CGO_ENABLED=1")
	if *update {
		if err := os.WriteFile("api.txt", []byte(strings.Join(missingFrom(nil, found), "\n")+"\n"), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	listed := listedAPI(t)
	for _, line := range missingFrom(found, listed) {
		t.Errorf("programs may depend on this, which is gone: %s", line)
	}
	for _, line := range missingFrom(listed, found) {
		t.Errorf("not in api.txt; if it is meant to last, run \"go test -run ListedAPI . -update\": %s", line)
	}
}

// An api holds one line for each exported name, field and method.
type api map[string]bool

func listedAPI(t *testing.T) api {
	text, err := os.ReadFile("api.txt")
	if err != nil {
		t.Fatal(err)
	}
	lines := api{}
	for line := range strings.Lines(string(text)) {
		lines[strings.TrimSpace(line)] = true
	}
	return lines
}

func missingFrom(have, want api) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(want)), func(line string) bool { return have[line] })
}

// trackSources reads the library's folders, so that go test's cache notices a
// change in them. It cannot see what the go command reads on a test's behalf.
func trackSources(t *testing.T) {
	err := filepath.WalkDir(".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (name == "build" || name == ".git") {
			return filepath.SkipDir
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func exportedAPI(t *testing.T, env ...string) api {
	list := exec.Command("go", "list", "-e", "-export", "-f", "{{.ImportPath}} {{.Name}} {{.Export}}", "./...")
	list.Env = append(os.Environ(), env...)
	list.Stderr = os.Stderr
	out, err := list.Output()
	if err != nil {
		t.Fatalf("go list with %v: %v", env, err)
	}
	found := api{}
	for line := range strings.Lines(string(out)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 3)
		path, name, export := fields[0], fields[1], fields[2]
		if name == "main" || export == "" || under(path, module+"/internal") {
			continue
		}
		open := func(string) (io.ReadCloser, error) { return os.Open(export) }
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", open).Import(path)
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range pkg.Scope().Names() {
			if token.IsExported(name) {
				found.add(pkg.Scope().Lookup(name))
			}
		}
	}
	short := api{}
	for line := range found {
		short[strings.ReplaceAll(line, module+"/", "")] = true
	}
	return short
}

func (a api) add(object types.Object) {
	if c, isConst := object.(*types.Const); isConst {
		a[fmt.Sprintf("%v = %v", c, c.Val())] = true
		return
	}
	if _, isType := object.(*types.TypeName); !isType {
		a[object.String()] = true
		return
	}
	typ := object.Type()
	if fields, ok := typ.Underlying().(*types.Struct); ok {
		a[fmt.Sprintf("type %v struct", typ)] = true
		for field := range fields.Fields() {
			if field.Exported() {
				a[fmt.Sprintf("%v: %v", typ, field)] = true
			}
		}
	} else {
		a[fmt.Sprintf("type %v %v", typ, typ.Underlying())] = true
	}
	for method := range types.NewMethodSet(types.NewPointer(typ)).Methods() {
		if method.Obj().Exported() {
			a[fmt.Sprintf("%v: method %s %v", typ, method.Obj().Name(), method.Type())] = true
		}
	}
}
