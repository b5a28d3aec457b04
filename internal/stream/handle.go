package stream

// A Handle lets a public type carry a Stream for other packages of this module,
// without a public method: the type embeds it under an unexported alias.
type Handle struct{ s *Stream }

// NewHandle returns a handle on s.
func NewHandle(s *Stream) Handle { return Handle{s} }

func (h Handle) stream() *Stream { return h.s }

// Of returns the stream of a value that embeds a Handle. It may be nil.
func Of(carrier interface{ stream() *Stream }) *Stream { return carrier.stream() }
