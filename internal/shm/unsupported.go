//go:build !linux

package shm

import (
	"errors"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Open says why this system has no shm transport.
func Open() (verbs.Provider, error) {
	return nil, fmt.Errorf("%w: the shm transport needs Linux", errors.ErrUnsupported)
}

// OpenForTies is as Open.
func OpenForTies() (verbs.Provider, error) { return Open() }
