package sluice

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

// On 32-bit systems the compiler aligns the 64-bit types of go.uber.org/atomic to
// only 4 bytes, and an operation on a misaligned one panics. Go does align the start
// of a variable or an allocation to 8, so each must be a multiple of 8 from there.

const uberAtomic = "go.uber.org/atomic"

var sizes386 = types.SizesFor("gc", "386")

// TestAlignedFields checks every type in the workspace, those of tests included.
func TestAlignedFields(t *testing.T) {
	l := newLoader(t)
	problems, holders := map[string]bool{}, 0
	for path, p := range l.listed {
		if p.DepOnly || strings.HasSuffix(path, ".test") {
			continue
		}
		for expr, tv := range l.load(path).info.Types {
			if holdsAtomic64(tv.Type) {
				holders++
			}
			if problem := misaligned(tv.Type); problem != "" {
				problems[problem+", in "+filepath.Dir(l.fset.Position(expr.Pos()).Filename)] = true
			}
		}
	}
	for _, problem := range slices.Sorted(maps.Keys(problems)) {
		t.Error(problem)
	}
	if holders == 0 {
		t.Error("found no 64-bit atomic to check")
	}
}

func TestAlignedRules(t *testing.T) {
	l := newLoader(t)
	for decl, aligned := range map[string]bool{
		"T struct{ n atomic.Int64; b bool }":                             true,
		"T struct{ a, b int32; n atomic.Int64 }":                         true,
		"T struct{ b bool; n *atomic.Int64 }":                            true,
		"T struct{ b bool; _ [0]std.Int64; n atomic.Int64 }":             true,
		"T[V any] struct{ n atomic.Int64; v V }":                         true,
		"T []atomic.Uint64":                                              true,
		"T struct{ b bool; n atomic.Int64 }":                             false,
		"T struct{ p *int; d atomic.Duration }":                          false,
		"T struct{ b bool; f [2]atomic.Float64 }":                        false,
		"T struct{ b bool; inner struct{ n atomic.Uint64 } }":            false,
		"T []struct{ n atomic.Int64; b bool }":                           false,
		"T [2]struct{ n atomic.Int64; b bool }":                          false,
		"T[V any] struct{ v V; n atomic.Int64 }":                         false,
		"T struct{ a struct{ n atomic.Int64; b bool }; n atomic.Int64 }": false,
	} {
		source := `package p; import (std "sync/atomic"; "` + uberAtomic + `"); var _ std.Bool; type ` + decl
		file, err := parser.ParseFile(l.fset, "", source, 0)
		if err != nil {
			t.Fatal(err)
		}
		pkg, err := (&types.Config{Importer: importerOf{l, nil}}).Check("p", l.fset, []*ast.File{file}, nil)
		if err != nil {
			t.Fatal(err)
		}
		if problem := misaligned(pkg.Scope().Lookup("T").Type()); (problem == "") != aligned {
			t.Errorf("type %s: got %q, want aligned = %t", decl, problem, aligned)
		}
	}
}

// TestAlignedInUse runs the counters of conn and rpc. As 386, a misaligned one panics.
func TestAlignedInUse(t *testing.T) {
	for _, transports := range [][]conn.Transport{{conn.TCP}, {conn.SHM, conn.TCP}} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		l, err := (&conn.ListenConfig{Config: conn.Config{Transports: transports}}).Listen(ctx, "tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		server := rpc.NewServer(nil)
		server.HandleFunc("echo", func(_ context.Context, req []byte) ([]byte, error) { return req, nil })
		go server.Serve(l) //nolint:errcheck // its failure fails the calls
		defer server.Close()
		client, err := rpc.Dial(ctx, transports[0].String(), l.Addr().String(), nil) // shm joins at once
		if err != nil {
			t.Fatal(err)
		}
		defer client.Close()
		for _, size := range []int{1, 1 << 20} {
			sent := bytes.Repeat([]byte{7}, size)
			if got, err := client.Call(ctx, "echo", sent); err != nil || !bytes.Equal(got, sent) {
				t.Fatalf("%v: %d of %d bytes came back, with %v", transports, len(got), size, err)
			}
		}
		stats := l.(*conn.Listener).Stats()
		if used := stats.Transports[0]; stats.Accepted[used] != 1 || conn.ReadTotals().Transports[used].BytesRead == 0 {
			t.Errorf("the listener counts %+v, and the process %+v", stats, conn.ReadTotals())
		}
	}
}

// holdsAtomic64 reports whether a value of type t contains a 64-bit atomic. Duration
// and Float64 are built on the two that it names.
func holdsAtomic64(t types.Type) bool {
	return contains(t, func(t types.Type) bool {
		named, ok := t.(*types.Named)
		return ok && (named.String() == uberAtomic+".Int64" || named.String() == uberAtomic+".Uint64")
	})
}

// sizeUnknown reports whether t contains a type parameter or a C type.
func sizeUnknown(t types.Type) bool {
	return contains(t, func(t types.Type) bool {
		_, generic := t.(*types.TypeParam)
		return generic || t.Underlying() == types.Typ[types.Invalid]
	})
}

// contains reports whether t, or a type that it holds by value, matches.
func contains(t types.Type, match func(types.Type) bool) bool {
	if match(types.Unalias(t)) {
		return true
	}
	switch t := t.Underlying().(type) {
	case *types.Array:
		return contains(t.Elem(), match)
	case *types.Struct:
		for field := range t.Fields() {
			if contains(field.Type(), match) {
				return true
			}
		}
	}
	return false
}

// misaligned says what would misalign an atomic in an aligned value of type t, if anything.
func misaligned(t types.Type) string {
	switch u := t.Underlying().(type) {
	case *types.Array:
		return misalignedElements(u.Elem())
	case *types.Slice:
		return misalignedElements(u.Elem())
	case *types.Struct:
		fields := slices.Collect(u.Fields())
		for i, field := range fields {
			if !holdsAtomic64(field.Type()) {
				continue
			}
			upTo := fields[:i+1]
			if i > 0 && (sizeUnknown(types.NewStruct(upTo, nil)) || sizes386.Offsetsof(upTo)[i]%8 != 0) {
				return fmt.Sprintf("field %s (%v) must come first in its struct", field.Name(), field.Type())
			}
			if problem := misaligned(field.Type()); problem != "" {
				return problem
			}
		}
	}
	return ""
}

func misalignedElements(elem types.Type) string {
	if !holdsAtomic64(elem) {
		return ""
	}
	if sizeUnknown(elem) || sizes386.Sizeof(elem)%8 != 0 {
		return fmt.Sprintf("the size of the element type %v must be a multiple of 8", elem)
	}
	return misaligned(elem)
}

// A loader type-checks packages from source as linux/386. It does not compile them,
// so it needs no 32-bit C compiler and accepts dependencies that do not build there.
type loader struct {
	t      *testing.T
	fset   *token.FileSet
	listed map[string]*listedPackage
}

type listedPackage struct {
	ImportPath, Dir   string
	GoFiles, CgoFiles []string
	ImportMap         map[string]string
	DepOnly           bool

	types *types.Package
	info  *types.Info
}

func newLoader(t *testing.T) *loader {
	list := exec.Command("go", "list", "-e", "-deps", "-test", "-json=ImportPath,Dir,GoFiles,CgoFiles,ImportMap,DepOnly", "work")
	list.Env = append(os.Environ(), "GOOS=linux", "GOARCH=386", "CGO_ENABLED=1")
	list.Stderr = os.Stderr
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	l := &loader{t, token.NewFileSet(), map[string]*listedPackage{}}
	for decoder := json.NewDecoder(bytes.NewReader(out)); ; {
		p := new(listedPackage)
		err := decoder.Decode(p)
		if errors.Is(err, io.EOF) {
			return l
		}
		if err != nil {
			t.Fatal(err)
		}
		l.listed[p.ImportPath] = p
	}
}

func (l *loader) load(path string) *listedPackage {
	p := l.listed[path]
	if p == nil {
		l.t.Fatalf("go list did not name %s", path)
	}
	if p.types != nil {
		return p
	}
	var files []*ast.File
	for _, name := range slices.Concat(p.GoFiles, p.CgoFiles) {
		file, err := parser.ParseFile(l.fset, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			l.t.Fatal(err)
		}
		files = append(files, file)
	}
	config := types.Config{Importer: importerOf{l, p.ImportMap}, Sizes: sizes386, FakeImportC: true, IgnoreFuncBodies: p.DepOnly}
	config.Error = func(err error) {
		if !p.DepOnly && len(p.CgoFiles) == 0 {
			l.t.Error(err)
		}
	}
	if !p.DepOnly {
		p.info = &types.Info{Types: map[ast.Expr]types.TypeAndValue{}}
	}
	name, _, _ := strings.Cut(path, " ")
	p.types, _ = config.Check(name, l.fset, files, p.info)
	return p
}

// An importerOf resolves the imports of one package.
type importerOf struct {
	*loader
	renamed map[string]string
}

func (i importerOf) Import(path string) (*types.Package, error) {
	if path == "unsafe" {
		return types.Unsafe, nil
	}
	if actual, ok := i.renamed[path]; ok {
		path = actual
	}
	return i.load(path).types, nil
}
