// Package conn is a drop-in for package net's TCP connections that runs on RDMA,
// or on shared memory within one host.
//
// Replace net.Listen and net.Dial with [Listen] and [Dial]. Every connection is a TCP connection
// for all its life, so firewalls, addresses, keep-alive and errors are TCP's own. Once it is busy,
// a fast path joins it and carries its bytes. While that is full or has failed, TCP does.
//
// The network says how the two ends find each other:
//
//	"tcp", "tcp4", "tcp6"  either may be a plain TCP program; RDMA is tried for [Config.RDMANets]
//	"sluice"               the server uses this package; needs no setting, and passes NAT and proxies
//	"rdma", "shm"          as "tcp", but the connection is made only once it has that fast path
//
// Unix networks are passed to package net, and so is "tcp" if the environment has
// SLUICE_TRANSPORTS=off. The results then have that package's own types.
package conn
