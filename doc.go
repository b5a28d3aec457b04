// Package sluice is the root of Sluice, an RDMA messaging transport for Go. It
// exports nothing.
//
// Most programs need only [github.com/sluice-rdma/sluice/conn], whose Listen
// and Dial give a net.Conn that runs on RDMA, on shared memory or on TCP.
// [github.com/sluice-rdma/sluice/rpc] makes calls on it, and
// [github.com/sluice-rdma/sluice/netpollconn] gives it netpoll's interfaces.
// [github.com/sluice-rdma/sluice/rcqp] has messages and one-sided reads, on
// connections from [github.com/sluice-rdma/sluice/cm].
// [github.com/sluice-rdma/sluice/device] describes the machine's RDMA devices,
// and [github.com/sluice-rdma/sluice/mempool] lends registered memory.
package sluice
