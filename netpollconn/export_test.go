package netpollconn

import "github.com/cloudwego/netpoll"

const MaxLeaked = maxLeaked

// Leaked is the process's count of leaked buffers.
var Leaked = &leaked

// Loans returns how many buffers c has lent to its readers and to its writer.
func Loans(c netpoll.Connection) (readers, writer int32) {
	l := c.(*connection).loans
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.held[toReader], l.held[toWriter]
}
