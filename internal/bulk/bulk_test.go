package bulk

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestCopyIsTheBuiltInOne(t *testing.T) {
	src := make([]byte, 4*Min)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	sizes := []int{0, 1, Min - 1, Min, Min + 1, 3*Min + 7}
	for _, room := range sizes {
		for _, size := range sizes {
			for shift := range 80 {
				got, want := make([]byte, len(src)), make([]byte, len(src))
				if Copy(got[shift:][:room], src[:size]) != copy(want[shift:][:room], src[:size]) || !bytes.Equal(got, want) {
					t.Fatalf("it differs for %d bytes into %d, at %d", size, room, shift)
				}
			}
		}
	}
}
