// Package fifo is a queue that stops allocating once it has reached its size.
package fifo

// A Queue is a first-in, first-out queue. The zero value is empty.
type Queue[T any] struct {
	items   []T // its length is a power of two
	head, n int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.n }

// Push adds v at the back.
func (q *Queue[T]) Push(v T) {
	if q.n == len(q.items) {
		q.grow()
	}
	*q.At(q.n) = v
	q.n++
}

// PushFront adds v at the front.
func (q *Queue[T]) PushFront(v T) {
	if q.n == len(q.items) {
		q.grow()
	}
	q.head = (q.head - 1) & (len(q.items) - 1)
	q.items[q.head] = v
	q.n++
}

func (q *Queue[T]) grow() {
	items := make([]T, max(2, 2*q.n))
	copy(items[copy(items, q.items[q.head:]):], q.items[:q.head])
	q.items, q.head = items, 0
}

// At returns the item i places from the front. It is valid until the next Push.
func (q *Queue[T]) At(i int) *T { return &q.items[(q.head+i)&(len(q.items)-1)] }

// Pop removes the front item, which must exist.
func (q *Queue[T]) Pop() T {
	v := q.items[q.head]
	q.Drop()
	return v
}

// Drop is Pop without the copy.
func (q *Queue[T]) Drop() {
	var zero T
	q.items[q.head] = zero
	q.head = (q.head + 1) & (len(q.items) - 1)
	q.n--
}
