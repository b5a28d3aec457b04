// Package quirks holds the tests that run Sluice's C code and the real librdmacm against
// odd devices and odd hosts. They do nothing outside lab/rdma-vm.
//
// Each test on Soft-RoCE runs in a process of its own, with testdata/shim.c preloaded.
// That file lists the quirks. To add one, give it a name there and call under with that name.
package quirks
