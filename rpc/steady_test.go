package rpc

import (
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestSteadyLoadMakesNoSlowVerb(t *testing.T) {
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("it brings its own card models")
	}
	const size = 2*mib + 300*kib
	for _, name := range []string{"mlx5", "bnxt_re", "mana"} {
		t.Run(name, func(t *testing.T) {
			device := faulty.Wrap(testenv.RDMA().Provider(t), faulty.Devices[name])
			on := carrierOn(testenv.RDMA(), conn.Config{}, backend.Set{RDMA: device, Pool: testenv.NewPool(t, 1<<30)})
			c := on.fixedClient(t, on.serve(t, nil).address, Config{})
			ctx := patient(t)
			buffers := [][]byte{pooledBuffer(t, size), registeredBuffer(t, size), heapBuffer(t, size)}
			testenv.ExpectNoSlowVerbs(t, device, func() {
				mustEcho(t, c, 64)
				mustEcho(t, c, size)
				for _, b := range buffers {
					_, err := c.CallBuffers(ctx, "echo-buffers", Message{Body: [][]byte{b}}, [][]byte{b})
					must(t, err)
				}
			})
			if stats := c.Stats(); (stats.SentByRead > stats.SentByStream) != (name == "mlx5") {
				t.Errorf("the wrong way was taken: %+v", stats)
			}
		})
	}
}

func TestOnlyATrustingDialAsksIWARPForManyReads(t *testing.T) {
	for trust, want := range map[bool]int{false: 1, true: 16} {
		device := faulty.Wrap(testenv.Soft().Provider(t), faulty.Devices["erdma"])
		on := carrierOn(testenv.Soft(), conn.Config{}, backend.Set{RDMA: device, Pool: testenv.NewPool(t, 0)})
		mustEcho(t, on.serve(t, nil).client(t, &ClientConfig{Config: Config{TrustPeers: trust}, Dial: on.dial}), 64)
		if got := device.ReadDepths(); got[len(got)-1] != want {
			t.Errorf("with TrustPeers %v, the depths were %v", trust, got)
		}
	}
}
