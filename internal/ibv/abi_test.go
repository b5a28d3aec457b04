//go:build linux && cgo

package ibv

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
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
		structure = regexp.MustCompile(`^struct sl_(\w+) \{( // prefix)?`)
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
			if m[2] == "" {
				assert("sizeof(struct sl_%[1]s) == sizeof(struct %[1]s)", name)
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
