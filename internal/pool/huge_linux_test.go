package pool

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestCardBuffersLieOnHugePages(t *testing.T) {
	for limit, want := range map[int64]int{hugeBudget: hugePageSize, hugeBudget - 1: hugeFrom} {
		p := New(limit)
		b, err := p.Reserve(fakeDevice{Pins: true}, hugeFrom)
		if err != nil {
			t.Fatal(err)
		}
		mem := b.Region().Mem
		if len(mem) != want || want == hugePageSize && verbs.Address(mem)%hugePageSize != 0 {
			t.Errorf("with a budget of %d, the slab has %d bytes at %#x, want %d", limit, len(mem), verbs.Address(mem), want)
		}
		_, noSupport := os.Stat("/sys/kernel/mm/transparent_hugepage")
		if advised := hugeAdvised(t, mem); noSupport == nil && advised != (want == hugePageSize) {
			t.Errorf("with a budget of %d, huge pages were asked for: %v", limit, advised)
		}
		b.Release()
		p.Trim()
	}
}

func hugeAdvised(t *testing.T, mem []byte) bool {
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	inside := false
	for line := range strings.Lines(string(smaps)) {
		var from, to uint64
		if _, err := fmt.Sscanf(line, "%x-%x ", &from, &to); err == nil {
			inside = from <= verbs.Address(mem) && verbs.Address(mem) < to
		}
		if inside && strings.HasPrefix(line, "VmFlags:") {
			return strings.Contains(line, " hg")
		}
	}
	return false
}
