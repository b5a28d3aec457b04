package rpc

// MarkQuick makes the next call of method run on the read loop, however slow the machine is.
func (s *Server) MarkQuick(method string) { (*s.handlers.Load())[method].streak.Store(quickStreak) }

// IsQuick reports whether the next call of method may run on the read loop.
func (s *Server) IsQuick(method string) bool {
	return (*s.handlers.Load())[method].streak.Load() >= quickStreak
}
