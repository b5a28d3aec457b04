package pool

import "github.com/sluice-rdma/sluice/internal/race"

// poison overwrites a released buffer in builds with the race detector, which
// cannot see this memory, so that a use after Release shows as wrong data.
func poison(b []byte) {
	if race.Enabled {
		b[0] = 0xdb
		for n := 1; n < len(b); n *= 2 {
			copy(b[n:], b[:n])
		}
	}
}
