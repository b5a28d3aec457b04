//go:build !linux

package pool

import "github.com/sluice-rdma/sluice/internal/verbs"

// mapMemory can use the heap, because these systems have no provider.
func mapMemory(size int) (mem, mapping []byte, err error) {
	mapping = make([]byte, size+Alignment)
	return mapping[-verbs.Address(mapping)%Alignment:][:size:size], mapping, nil
}

func unmapMemory([]byte) {}

// LockLimit reports that no limit on locked memory applies.
func LockLimit() (bytes int64, limited bool) { return 0, false }
