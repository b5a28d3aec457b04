// Package conn is a drop-in for package net's TCP connections that runs on RDMA,
// or on shared memory within one host.
//
// Replace net.Listen and net.Dial with [Listen] and [Dial]. The network names the
// transport:
//
//	"rdma"                 InfiniBand, RoCE or iWARP, and nothing else
//	"shm"                  shared memory between processes of one user, and nothing else
//	"tcp", "tcp4", "tcp6"  the best transport that both ends have, plain TCP included
//	"sluice"               the same where both ends use this package, also through NAT and proxies
//
// RDMA and shared memory are the fast transports, and a connection's use of one is its fast
// path. On "tcp", either peer may be a plain TCP program, and a dial tries RDMA only for
// [Config.RDMANets]. On "sluice", both must name that network, and no setting is needed.
//
// On those two, a fast path is tied to a TCP connection between the same peers. That proves
// who the peer is, so that shared memory can join different users, and it carries the
// stream while RDMA fails.
//
// Every connection is a [*Conn], with TCP's deadlines, half-close, addresses and
// error values. Unlike TCP, a process must call Close before it exits, or the
// peer sees a reset, and on RDMA may miss the last bytes.
//
// Unix networks are passed to package net, and so is "tcp" if the environment has
// SLUICE_TRANSPORTS=off. The results then have that package's own types.
package conn
