package rpc

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestTableIsAMap(t *testing.T) {
	var got table[int]
	want, r := map[uint64]int{}, rand.New(rand.NewPCG(1, 2))
	for step := range 5000 {
		id := r.Uint64N(200)
		value, ok := got.get(id)
		if wantValue, wantOK := want[id]; value != wantValue || ok != wantOK || got.len != len(want) {
			t.Fatalf("step %d: %d has %d, %v, in a table of %d", step, id, value, ok, got.len)
		}
		want[id] = step
		switch {
		case !ok:
			got.add(id, step)
		case r.IntN(2) == 0:
			got.replace(id, step)
		default:
			got.remove(id)
			delete(want, id)
		}
	}
	if !slices.Equal(slices.Sorted(got.values), slices.Sorted(maps.Values(want))) {
		t.Error("the values differ")
	}
}
