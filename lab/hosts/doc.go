// Package hosts holds the tests that change the devices, addresses and users of
// lab/rdma-vm under running listeners and dialers. They do nothing outside it.
package hosts
