//go:build !linux || !(cgo || (sluice_purego && (amd64 || arm64)))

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
		return nil, fmt.Errorf("%w: this program was built without cgo; to use RDMA, build it with CGO_ENABLED=1, "+
			"or on amd64 and arm64 with -tags sluice_purego", errors.ErrUnsupported)
	}
	return nil, fmt.Errorf("%w: RDMA needs Linux", errors.ErrUnsupported)
}
