// Package ibv is the provider for real RDMA devices. It loads libibverbs and
// librdmacm with dlopen, so neither is needed to build or to start a program.
// It is the only package with C.
package ibv
