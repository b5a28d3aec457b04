// Package netpollconn offers the interfaces of CloudWeGo's netpoll on Sluice, for
// programs and frameworks that are written against them. It uses neither netpoll's
// poller nor its buffers.
//
// On RDMA, a Reader lends large messages from the registered memory that they
// arrived in, and Malloc returns registered memory that is sent as it is. Close does
// not end those slices: call Release, and Flush after a Malloc, even on a closed
// connection, or the memory leaks and the process in the end stops lending.
// docs/netpoll.md says when bytes are copied, and lists the differences from netpoll.
package netpollconn
