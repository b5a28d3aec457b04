//go:build cross

package sluice

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// TestSameAPI compiles the library for five platforms, so it runs only under
// the tag that "make test-cross" sets.
func TestSameAPI(t *testing.T) {
	want := exportedAPI(t, "CGO_ENABLED=1")
	if len(want) == 0 {
		t.Fatal("found no exported name")
	}
	for _, target := range []string{"linux/amd64", "linux/386", "darwin/arm64", "windows/amd64"} {
		goos, goarch, _ := strings.Cut(target, "/")
		got := exportedAPI(t, "CGO_ENABLED=0", "GOOS="+goos, "GOARCH="+goarch)
		for _, line := range missingFrom(got, want) {
			if goarch != "386" || !strings.Contains(line, "netpollconn.") { // netpoll itself does not compile there
				t.Errorf("%s without cgo lacks: %s", target, line)
			}
		}
		for _, line := range missingFrom(want, got) {
			t.Errorf("%s without cgo adds: %s", target, line)
		}
	}
}

var update = flag.Bool("update", false, "rewrite api.txt")

// Every line of api.txt is a promise, so a change may add lines and do nothing else.
func TestListedAPI(t *testing.T) {
	found := exportedAPI(t, "CGO_ENABLED=1")
	if *update {
		if err := os.WriteFile("api.txt", []byte(strings.Join(missingFrom(nil, found), "\n")+"\n"), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	text, err := os.ReadFile("api.txt")
	if err != nil {
		t.Fatal(err)
	}
	listed := api{}
	for line := range strings.Lines(string(text)) {
		listed[strings.TrimSpace(line)] = true
	}
	for _, line := range missingFrom(found, listed) {
		t.Errorf("programs may depend on this, which is gone: %s", line)
	}
	for _, line := range missingFrom(listed, found) {
		t.Errorf("not in api.txt; if it is meant to last, run \"go test -tags cross -run ListedAPI . -update\": %s", line)
	}
}

// An api holds one line for each exported name, field and method.
type api map[string]bool

func missingFrom(have, want api) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(want)), func(line string) bool { return have[line] })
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
