//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const realHeaders = `#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
`

var nativeCompiler = cmp.Or(os.Getenv("CC"), "cc")

func compile(cc, source string) error {
	// The RDMA headers are the same for every machine, so a cross compiler may use the host's.
	cmd := exec.Command(cc, "-fsyntax-only", "-idirafter", "/usr/include", "-xc", "-")
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

func needHeaders(t *testing.T) {
	if err := compile(nativeCompiler, realHeaders); err != nil && os.Getenv("CI") != "" {
		t.Fatalf("the RDMA headers are missing: %v", err)
	} else if err != nil {
		t.Skip("needs libibverbs-dev and librdmacm-dev")
	}
}

// TestABI turns each declaration in abi.go into a static assertion against the real
// headers, for this machine and for arm64, if its cross compiler is here.
func TestABI(t *testing.T) {
	needHeaders(t)
	compilers := map[string]string{"arm64": "aarch64-linux-gnu-gcc"}
	compilers[runtime.GOARCH] = nativeCompiler
	for arch, cc := range compilers {
		t.Run(arch, func(t *testing.T) {
			if _, err := exec.LookPath(cc); err != nil {
				t.Skip("needs", cc)
			}
			checkABI(t, types.SizesFor("gc", arch), cc)
		})
	}
}

func checkABI(t *testing.T, sizes types.Sizes, cc string) {
	fset := token.NewFileSet()
	file, err := parser.ParseFile(fset, "abi.go", nil, parser.ParseComments)
	must(t, err)
	pkg, err := (&types.Config{Sizes: sizes}).Check("ibv", fset, []*ast.File{file}, nil)
	must(t, err)
	comments := map[int]string{}
	for _, group := range file.Comments {
		comments[fset.Position(group.Pos()).Line] = strings.TrimSpace(group.Text())
	}
	commentOn := func(o types.Object) string { return comments[fset.Position(o.Pos()).Line] }

	source := realHeaders
	assert := func(format string, args ...any) {
		source += fmt.Sprintf("_Static_assert(%[1]s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	for _, name := range pkg.Scope().Names() {
		object := pkg.Scope().Lookup(name)
		if c, ok := object.(*types.Const); ok {
			assert("%s == %s", name[1:], c.Val())
			continue
		}
		s := object.Type().Underlying().(*types.Struct)
		relation := map[string]string{"": "==", "prefix": ">=", "grows": "<="}[commentOn(object)]
		assert("sizeof(struct %s) %s %d", name, relation, sizes.Sizeof(s))
		fields := slices.Collect(s.Fields())
		for i, offset := range sizes.Offsetsof(fields) {
			if f := fields[i]; f.Name() != "_" {
				path := cmp.Or(commentOn(f), f.Name())
				assert("offsetof(struct %s, %s) == %d", name, path, offset)
				assert("sizeof(((struct %s *)0)->%s) == %d", name, path, sizes.Sizeof(f.Type()))
			}
		}
	}
	assert("RTLD_NOW == 2 && sizeof(Dl_info) == 4 * sizeof(char *) && offsetof(Dl_info, dli_fname) == 0")

	// These numbers pass through the provider unchanged.
	for name, status := range map[string]verbs.Status{
		"SUCCESS": verbs.Success, "LOC_LEN_ERR": verbs.LocalLengthError, "LOC_QP_OP_ERR": verbs.LocalQPError,
		"LOC_PROT_ERR": verbs.LocalProtection, "WR_FLUSH_ERR": verbs.Flushed, "MW_BIND_ERR": verbs.BindError,
		"BAD_RESP_ERR": verbs.BadResponse, "LOC_ACCESS_ERR": verbs.LocalAccessError, "REM_INV_REQ_ERR": verbs.RemoteInvalid,
		"REM_ACCESS_ERR": verbs.RemoteAccessError, "REM_OP_ERR": verbs.RemoteOpError, "RETRY_EXC_ERR": verbs.RetryExceeded,
		"RNR_RETRY_EXC_ERR": verbs.RNRRetryExceeded, "FATAL_ERR": verbs.FatalError,
		"RESP_TIMEOUT_ERR": verbs.ResponseTimeout, "GENERAL_ERR": verbs.GeneralError,
	} {
		assert("IBV_WC_%s == %d", name, status)
	}
	for state := verbs.PortDown; state <= verbs.PortActiveDefer; state++ {
		assert("IBV_PORT_%s == %d", state, uint8(state))
	}

	must(t, compile(cc, source))
	t.Logf("%d assertions hold", strings.Count(source, "_Static_assert"))
}

// No compiler checks a call by name, so this does: the symbol is one that load finds, and its
// prototype takes that many arguments.
func TestABIOfCalls(t *testing.T) {
	needHeaders(t)
	known := strings.Fields(strings.ReplaceAll(libcSymbols+" "+verbsSymbols+" "+cmSymbols, "?", ""))
	symbolOf := func(n ast.Node) string {
		if call, ok := n.(*ast.CallExpr); ok && types.ExprString(call.Fun) == "lib" {
			name, _ := strconv.Unquote(types.ExprString(call.Args[0]))
			return name
		}
		return ""
	}
	source, unused := realHeaders+"#undef ibv_reg_mr\nvoid calls(void) {\n", slices.Clone(known)
	visit := func(n ast.Node) bool {
		if name := symbolOf(n); name != "" && !slices.Contains(known, name) {
			t.Errorf("%s is never loaded", name)
		} else {
			unused = slices.DeleteFunc(unused, func(s string) bool { return s == name })
		}
		call, ok := n.(*ast.CallExpr)
		if !ok {
			return true
		}
		name, count := "", len(call.Args)
		if method, ok := call.Fun.(*ast.SelectorExpr); ok {
			name = symbolOf(method.X)
		}
		if name == "" && count > 0 {
			name, count = symbolOf(call.Args[0]), count-1
		}
		if name != "" {
			source += name + "(" + strings.Join(slices.Repeat([]string{"0"}, count), ", ") + ");\n"
		}
		return true
	}
	files, _ := filepath.Glob("*.go")
	for _, name := range slices.DeleteFunc(files, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		must(t, err)
		ast.Inspect(file, visit)
	}
	if must(t, compile(nativeCompiler, source+"}\n")); len(unused) > 0 {
		t.Errorf("%q are loaded, and never used", unused)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
