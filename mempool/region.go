package mempool

import (
	"errors"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/pool"
)

// A Region is memory of the caller's that devices can use in place, as they can
// a [Buffer]. Any slice of it can be passed to the buffer form of an RPC.
type Region struct{ memory *pool.Memory }

// Register makes mem a region. It may be on the Go heap or mapped, and must stay
// mapped until the region is closed.
//
// Each device registers the whole region when it first needs a part, and keeps it
// while the budget allows. If it does not fit, transfers register it piece by piece.
func Register(mem []byte) (*Region, error) {
	if len(mem) == 0 {
		return nil, errors.New("mempool: the memory to register is empty")
	}
	m, err := pool.Default().Adopt(mem)
	if err != nil {
		return nil, fmt.Errorf("mempool: %w; register each range once", err)
	}
	return &Region{m}, nil
}

// Close ends the registration. The memory may be unmapped once Close has succeeded
// and the calls that were given it have returned. Close fails while a device is
// using the registration. A second call does nothing.
func (r *Region) Close() error {
	if r == nil || r.memory == nil {
		return nil
	}
	if err := r.memory.Close(); err != nil {
		return fmt.Errorf("mempool: closing a region: %w", err)
	}
	return nil
}
