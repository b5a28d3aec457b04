package hostaddr

import (
	"crypto/sha256"
	"net/netip"
	"os"
)

// OwnLoopback returns a loopback address that stands for this network namespace of this
// host. Every namespace has 127.0.0.1, so a proof that is bound to that would hold in all.
func OwnLoopback() netip.Addr {
	// Without /proc, all such processes have the same one.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/net")
	sum := sha256.Sum256(append(boot, namespace...))
	return netip.AddrFrom4([4]byte{127, sum[0], sum[1], sum[2]})
}
