//go:build !race

package bulk

import "golang.org/x/sys/cpu"

// fast leaves out AMD's processors before Zen 5, which lack VNNI. On some of them the instruction
// is reported to be twenty times slower at certain alignments.
var fast = cpu.X86.HasERMS && cpu.X86.HasAVXVNNI

func copyLong(dst, src []byte) int {
	n := min(len(dst), len(src))
	if n < Min || !fast {
		return copy(dst, src)
	}
	moveString(&dst[0], &src[0], n)
	return n
}

//go:noescape
func moveString(dst, src *byte, n int)
