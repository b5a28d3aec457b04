// Package conn is a drop-in for package net's TCP connections that runs on RDMA,
// or on shared memory within one host.
//
// Replace net.Listen and net.Dial with [Listen] and [Dial]. The network names the
// transport:
//
//	"rdma"                 InfiniBand, RoCE or iWARP, and nothing else
//	"shm"                  shared memory between processes of one user, and nothing else
//	"tcp", "tcp4", "tcp6"  the best transport that both ends have, plain TCP included
//
// Every connection is a [*Conn], with TCP's deadlines, half-close, addresses and
// error values. Unlike TCP, a process must call Close before it exits, or the
// peer sees a reset and may miss the last bytes.
package conn
