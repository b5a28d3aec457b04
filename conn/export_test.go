package conn

import (
	"maps"
	"net"
	"slices"
)

// FirstMemory is the least time for which a failure is remembered, StepLimit the most for
// which a join waits, and QuestionLimit that for a question.
const (
	FirstMemory   = firstMemory
	StepLimit     = stepLimit
	QuestionLimit = questionLimit
)

// SocketGrace is how long a listener leaves a connection to others that share its socket.
const SocketGrace = socketGrace

// StatusOf is a connection's entry in Connections. So it makes none join.
func StatusOf(c net.Conn) Status { return c.(*Conn).c.status() }

// ForgetFailures keeps a test from meeting what an earlier one has learnt about the same port.
func ForgetFailures() {
	routes.mu.Lock()
	defer routes.mu.Unlock()
	clear(routes.known)
}

// CloseIdleDesks spares a leak check the wait for the desks that outlast their connections.
func CloseIdleDesks() {
	dialerDesks.mu.Lock()
	defer dialerDesks.mu.Unlock()
	for _, d := range slices.Collect(maps.Values(dialerDesks.byPort)) {
		if len(d.conns)+len(d.visits) == 0 && d.desk != nil {
			d.desk.Close()
			delete(dialerDesks.byPort, d.port)
			d.port = 0 // so that its timer removes no successor
		}
	}
}
