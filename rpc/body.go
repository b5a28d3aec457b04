package rpc

import "context"

// A large body in the plain form lands in a new slice, whose size the peer has only announced.
// So the slice grows as bytes arrive. All first steps on a connection together get firstTrust,
// and as much again as the connection has ever delivered, up to mostTrust. A peer that has
// been sending bodies thus has each one land in place at once.
const (
	firstTrust = pieceSize
	mostTrust  = 128 << 20
	growth     = 4
)

// pullPlain pulls all of the body of id, and has l pay for the slice.
func (s *session) pullPlain(ctx context.Context, id uint64, size int64, l *loan) (body []byte, err *Error) {
	step := nextSize(max(firstTrust, s.trust.widen(0, mostTrust)/2), size)
	if err := s.trust.take(ctx, step); err != nil {
		return nil, err
	}
	body, err = s.pullMore(ctx, id, size, nil, step, l)
	s.trust.give(step)
	for err == nil && int64(len(body)) < size {
		body, err = s.pullMore(ctx, id, size, body, nextSize(growth*int64(len(body)), size), l)
	}
	return body, err
}

// nextSize leaves no small rest, which would cost a copy of all that came before.
func nextSize(want, size int64) int64 {
	if size <= want+want/4 {
		return size
	}
	return want
}

// pullMore returns a slice of the first n bytes of the body, which begins with have.
func (s *session) pullMore(ctx context.Context, id uint64, size int64, have []byte, n int64, l *loan) ([]byte, *Error) {
	if err := l.grow(ctx, n); err != nil {
		return nil, err
	}
	body, offset := make([]byte, n), int64(len(have))
	copy(body, have)
	if offset > 0 {
		l.shrink(offset)
	}
	s.plainPulls.Inc()
	defer s.plainPulls.Dec()
	if err := s.pullRange(ctx, id, size, offset, segments{body[offset:]}); err != nil {
		return nil, err
	}
	s.trust.widen(n-offset, mostTrust)
	return body, nil
}

// plainProgress changes while plain bodies arrive, and other traffic alone does not change it.
func (s *session) plainProgress() uint64 {
	if s.plainPulls.Load() == 0 {
		return 0
	}
	return s.progress.Load()
}

// detach returns what pull does, or an error as soon as ctx ends. A READ cannot be cancelled,
// so pull then finishes on a goroutine of its own.
func detach(ctx context.Context, pull func() ([]byte, *Error)) ([]byte, *Error) {
	if ctx.Done() == nil {
		return pull()
	}
	var body []byte
	pulled := make(chan *Error, 1)
	go func() {
		var err *Error
		body, err = pull()
		pulled <- err
	}()
	select {
	case err := <-pulled:
		return body, err
	case <-ctx.Done():
		return nil, interrupted(ctx)
	}
}
