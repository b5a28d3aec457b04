package rpc

import "maps"

// A table is a map for the open calls of a connection. Ids count up as a rule, so nearly all find
// their place in an array, which spares a small call a tenth of its time.
type table[T any] struct {
	near [64]entry[T]
	far  map[uint64]T
	len  int
}

type entry[T any] struct {
	id    uint64
	used  bool
	value T
}

func (t *table[T]) get(id uint64) (value T, ok bool) {
	if e := &t.near[id%64]; e.used && e.id == id {
		return e.value, true
	}
	value, ok = t.far[id]
	return value, ok
}

// add needs an id that is not in the table.
func (t *table[T]) add(id uint64, value T) {
	t.len++
	if e := &t.near[id%64]; !e.used {
		*e = entry[T]{id, true, value}
		return
	}
	if t.far == nil {
		t.far = map[uint64]T{}
	}
	t.far[id] = value
}

// remove needs an id that is in the table.
func (t *table[T]) remove(id uint64) {
	t.len--
	if e := &t.near[id%64]; e.used && e.id == id {
		*e = entry[T]{}
	} else {
		delete(t.far, id)
	}
}

func (t *table[T]) replace(id uint64, value T) {
	t.remove(id)
	t.add(id, value)
}

func (t *table[T]) values(yield func(T) bool) {
	for i := range t.near {
		if t.near[i].used && !yield(t.near[i].value) {
			return
		}
	}
	maps.Values(t.far)(yield)
}
