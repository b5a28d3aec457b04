//go:build !linux || !cgo

package ibv

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Open says why this build has no RDMA.
func Open(verbs.Options) (verbs.Provider, error) {
	if runtime.GOOS == "linux" {
		return nil, fmt.Errorf("%w: this program was built without cgo; build it with CGO_ENABLED=1 to use RDMA", errors.ErrUnsupported)
	}
	return nil, fmt.Errorf("%w: RDMA needs Linux", errors.ErrUnsupported)
}
