package hostaddr

import (
	"crypto/sha256"
	"os"
	"sync"
)

// Namespace returns bytes that stand for this network namespace of this host. Without /proc,
// all such processes have the same ones.
var Namespace = sync.OnceValue(func() [8]byte {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/net")
	sum := sha256.Sum256(append(boot, namespace...))
	return [8]byte(sum[:])
})
