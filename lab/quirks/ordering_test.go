//go:build linux

package quirks

import (
	"slices"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestOnlyLastingRegionsAreRelaxed(t *testing.T) {
	t.Parallel()
	if !under(t, "card") {
		return
	}
	dev, p := newBareEnd(t, near).Device(), testenv.NewPool(t, 16<<20)
	brief, err := p.Pin(dev, make([]byte, 100), verbs.LocalWrite)
	must(t, err)
	must(t, p.Unpin(dev, brief))
	adopted, err := p.Adopt(make([]byte, 200))
	must(t, err)
	_, err = adopted.RegionOn(dev)
	must(t, err)
	must(t, adopted.Close())
	if got := calls(t, "reg_mr"); !slices.Equal(got, []string{"reg_mr strict 100", "reg_mr relaxed 200"}) {
		t.Errorf("got %q", got)
	}
}
