// Package paths tests tied connections on the kernel's own RDMA stack: that they outlive
// their path, close without their peer, and reach a server behind a service address.
// The tests do nothing outside lab/rdma-vm. With -long they run at full length.
package paths
