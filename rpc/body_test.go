package rpc

import (
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestSizesInEveryForm(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		sizes := []int{0, 1, 64 * kib, 64*kib + 1, 256*kib + 1, mib + 1}
		if on.name != secure.name && !testenv.InVM() {
			sizes = append(sizes, 4*kib-52, 64*kib-1, 256*kib, mib-1, mib, 2*mib+17)
		}
		trust := Config{TrustPeers: !testenv.ConfinesKeys()}
		s := on.serve(t, &ServerConfig{Config: trust})
		c := s.client(t, &ClientConfig{Config: trust})
		var total uint64
		for i, size := range sizes {
			req := noise(byte(i), size)
			for _, method := range []string{"echo", "echo-buffers"} {
				if err := roundTrip(patient(t), c, method, req); err != nil {
					t.Fatalf("Call of %s with %d bytes: %v", method, size, err)
				}
				if err := roundTripBuffers(patient(t), c, method, req); err != nil {
					t.Fatalf("CallBuffers of %s with %d bytes: %v", method, size, err)
				}
				total += 2 * uint64(size)
			}
		}
		for _, st := range []Stats{c.Stats(), s.Stats()} {
			reads := on.reads()
			if st.Calls != uint64(4*len(sizes)) || st.ReceivedByRead+st.ReceivedByStream != total || st.ReceivedByRead > 0 != reads || st.ReadOff == "" != reads {
				t.Errorf("after %d bytes each way: %+v", total, st)
			}
		}
	})
}
