package rpc

import (
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestReadOnlyMemoryGoesByRead(t *testing.T) {
	const size = 512 * kib
	body, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	must(t, err)
	t.Cleanup(func() { must(t, syscall.Munmap(body)) })
	fillPattern(1, body)
	must(t, syscall.Mprotect(body, syscall.PROT_READ))
	for _, trust := range []bool{!testenv.ConfinesKeys(), true} {
		cfg := Config{TrustPeers: trust}
		c := card.fixedClient(t, card.serve(t, &ServerConfig{Config: cfg}).address, cfg)
		reply, check := make([]byte, size), watchMoved(t, c)
		if _, err := c.CallBuffers(patient(t), "echo", Message{Body: [][]byte{body}}, [][]byte{reply}); err != nil || !holdsPattern(1, reply) {
			t.Fatalf("the reply is wrong: %v", err)
		}
		check(moved{size, 0, size, 0})
	}
}
