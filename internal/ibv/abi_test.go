//go:build linux && cgo

package ibv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const realHeaders = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"

func compile(source string) (string, error) {
	cmd := exec.Command("cc", "-fsyntax-only", "-I.", "-xc", "-")
	cmd.Stdin = strings.NewReader(source)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// TestABI turns each declaration in abi.h into a static assertion against the
// real headers.
func TestABI(t *testing.T) {
	if out, err := compile(realHeaders); err != nil {
		if os.Getenv("CI") != "" {
			t.Fatalf("the RDMA headers are missing: %v\n%s", err, out)
		}
		t.Skip("needs libibverbs-dev and librdmacm-dev")
	}
	header, err := os.ReadFile("abi.h")
	if err != nil {
		t.Fatal(err)
	}

	var (
		constant  = regexp.MustCompile(`^\tSL_(\w+) =`)
		structure = regexp.MustCompile(`^struct sl_(\w+) \{(?: // (prefix|grows))?`)
		field     = regexp.MustCompile(`^\t[^(;]*?(?:\(\*(\w+)\)\(.*\)|(\w+)(?:\[\d+\])?);(?: // (\S+))?$`)
	)
	source := realHeaders + "#include \"abi.h\"\n"
	assert := func(format string, args ...any) {
		source += fmt.Sprintf("_Static_assert(%[1]s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	var name string
	for line := range strings.Lines(string(header)) {
		line = strings.TrimSuffix(line, "\n")
		if m := constant.FindStringSubmatch(line); m != nil {
			assert("(long)SL_%[1]s == (long)%[1]s", m[1])
		} else if m := structure.FindStringSubmatch(line); m != nil {
			name = m[1]
			switch m[2] {
			case "":
				assert("sizeof(struct sl_%[1]s) == sizeof(struct %[1]s)", name)
			case "grows":
				assert("sizeof(struct sl_%[1]s) >= sizeof(struct %[1]s)", name)
			}
		} else if m := field.FindStringSubmatch(line); m != nil {
			ours, theirs := m[1]+m[2], m[3]
			if theirs == "" {
				theirs = ours
			}
			if !strings.HasPrefix(ours, "pad") {
				assert("offsetof(struct sl_%[1]s, %[2]s) == offsetof(struct %[1]s, %[3]s)", name, ours, theirs)
				assert("sizeof(((struct sl_%[1]s *)0)->%[2]s) == sizeof(((struct %[1]s *)0)->%[3]s)", name, ours, theirs)
			}
		} else if strings.HasPrefix(line, "\t") {
			t.Errorf("this line of abi.h would go unchecked: %s", line)
		}
	}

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

	if out, err := compile(source); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("%d assertions hold", strings.Count(source, "_Static_assert"))
}

// Providers report a failed post in three ways, and no software device in the second.
func TestEveryStyleOfFailureGivesAnErrno(t *testing.T) {
	const source = `
#include "shim.c"
static int style;
static int fail(void) { if (style == 2) errno = ENOMEM; return style == 0 ? ENOMEM : style == 1 ? -ENOMEM : -1; }
static int post_send(struct sl_ibv_qp *q, struct sl_ibv_send_wr *w, struct sl_ibv_send_wr **b) { return fail(); }
static int post_recv(struct sl_ibv_qp *q, struct sl_ibv_recv_wr *w, struct sl_ibv_recv_wr **b) { return fail(); }
static int arm(struct sl_ibv_cq *q, int s) { return fail(); }
int main(void) {
	struct sl_ibv_context context = {.post_send = post_send, .post_recv = post_recv, .req_notify_cq = arm};
	struct sl_ibv_qp qp = {.context = &context};
	struct sl_ibv_cq cq = {.context = &context};
	struct sl_ibv_send_wr send;
	struct sl_ibv_recv_wr recv;
	for (style = 0; style < 3; style++) printf("%d %d %d ", sl_post((uintptr_t)&qp, 0, (uintptr_t)&send), sl_post((uintptr_t)&qp, (uintptr_t)&recv, 0), sl_arm(&cq));
}`
	program := filepath.Join(t.TempDir(), "styles")
	build := exec.Command("cc", "-I.", "-o", program, "-xc", "-", "-ldl", "-lpthread")
	build.Stdin = strings.NewReader(source)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	out, err := exec.Command(program).Output()
	if want := strings.Repeat(fmt.Sprint(int(syscall.ENOMEM), " "), 9); err != nil || string(out) != want {
		t.Errorf("got %q, %v; want %q", out, err, want)
	}
}

func BenchmarkCostsOfACgoCall(b *testing.B) {
	for q := new(qp); b.Loop(); {
		q.free() // of nothing
	}
}
