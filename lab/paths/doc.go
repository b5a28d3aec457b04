// Package paths tests connections on the kernel's own RDMA stack: that they live as long as TCP's
// and outlive their path, lose nothing at a close or an exit, and reach whom TCP reaches.
// The tests do nothing outside lab/rdma-vm. With -long they run at full length.
package paths
