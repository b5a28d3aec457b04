package sluice

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// standardAtomics lists the packages that may import sync/atomic, and why. All
// others use go.uber.org/atomic.
var standardAtomics = map[string]string{
	"internal/release": "it stores to such words without a fence",
	"internal/stream":  "it sets and clears bits, and a pointer to a bell is generic",
	"internal/ring":    "its words lie in mapped memory, in a layout that the peer shares",
	"internal/race":    "it uses atomic operations only to show the race detector an ordering",
}

func TestStyle(t *testing.T) {
	fset, checked := token.NewFileSet(), 0
	err := filepath.WalkDir(".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name = filepath.ToSlash(name)
		if entry.IsDir() && (name == "build" || entry.Name() == "testdata" || name != "." && entry.Name()[0] == '.') {
			return filepath.SkipDir
		}
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return nil
		}
		file, err := parser.ParseFile(fset, name, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		checked++
		for _, stmt := range hiddenStatements(file) {
			t.Errorf("%v: move this statement out of the head of its if, for or switch", fset.Position(stmt.Pos()))
		}
		for _, spec := range file.Imports {
			if spec.Path.Value == `"sync/atomic"` && standardAtomics[filepath.ToSlash(filepath.Dir(name))] == "" {
				t.Errorf("%v: use go.uber.org/atomic", fset.Position(spec.Pos()))
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	if checked == 0 {
		t.Fatal("found no file to check")
	}
}

// hiddenStatements returns the init and post statements that do more than define
// variables or step a loop.
func hiddenStatements(file *ast.File) (found []ast.Stmt) {
	check := func(stmt ast.Stmt, loopVars []string) {
		if stmt != nil && !isDefinition(stmt) && !assignsOnly(stmt, loopVars) {
			found = append(found, stmt)
		}
	}
	for node := range ast.Preorder(file) {
		switch node := node.(type) {
		case *ast.IfStmt:
			check(node.Init, nil)
		case *ast.SwitchStmt:
			check(node.Init, nil)
		case *ast.TypeSwitchStmt:
			check(node.Init, nil)
		case *ast.ForStmt:
			vars := loopVariables(node)
			check(node.Init, vars)
			check(node.Post, vars)
		}
	}
	return found
}

func isDefinition(stmt ast.Stmt) bool {
	assign, ok := stmt.(*ast.AssignStmt)
	return ok && assign.Tok == token.DEFINE
}

// loopVariables returns the names that a loop defines or that its condition reads.
func loopVariables(loop *ast.ForStmt) (names []string) {
	var exprs []ast.Expr
	if isDefinition(loop.Init) {
		exprs = append(exprs, loop.Init.(*ast.AssignStmt).Lhs...)
	}
	if loop.Cond != nil {
		exprs = append(exprs, loop.Cond)
	}
	for _, expr := range exprs {
		for node := range ast.Preorder(expr) {
			if id, ok := node.(*ast.Ident); ok {
				names = append(names, id.Name)
			}
		}
	}
	return names
}

// assignsOnly reports whether stmt is an assignment, ++ or -- of the named variables.
func assignsOnly(stmt ast.Stmt, names []string) bool {
	var targets []ast.Expr
	switch stmt := stmt.(type) {
	case *ast.AssignStmt:
		targets = stmt.Lhs
	case *ast.IncDecStmt:
		targets = []ast.Expr{stmt.X}
	default:
		return false
	}
	return !slices.ContainsFunc(targets, func(target ast.Expr) bool {
		id, ok := target.(*ast.Ident)
		return !ok || !slices.Contains(names, id.Name)
	})
}

func TestStyleRules(t *testing.T) {
	for head, allowed := range map[string]bool{
		"if err := f(); err != nil":            true,
		"if v, ok := m[k]; ok":                 true,
		"switch v := f(); v":                   true,
		"for i := 0; i < n; i++":               true,
		"for d := 1; ; d = min(2*d, 50)":       true,
		"for ; len(rest) > 0; rest = rest[1:]": true,
		"if x = f(); x > 0":                    false,
		"if mu.Lock(); ready":                  false,
		"if n++; n > 3":                        false,
		"switch n++; n":                        false,
		"switch f(); v.(type)":                 false,
		"for ; ; cond.Wait()":                  false,
		"for mu.Lock(); busy; ":                false,
		"for i := 0; i < n; total++":           false,
		"for ; s.n > 0; s.n--":                 false,
	} {
		file, err := parser.ParseFile(token.NewFileSet(), "", "package p; func _() { "+head+" {} }", 0)
		if err != nil {
			t.Fatal(err)
		}
		if got := len(hiddenStatements(file)) == 0; got != allowed {
			t.Errorf("%s: allowed = %t, want %t", head, got, allowed)
		}
	}
}
