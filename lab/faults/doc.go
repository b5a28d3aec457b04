// Package faults holds the tests that damage the cable, the peer and the limits
// of lab/rdma-vm. They do nothing outside it. With -long they run at full length.
package faults
