// Package ibv is the provider for real RDMA devices. It loads libibverbs and
// librdmacm with dlopen, so neither is needed to build or to start a program.
//
// The binding is written in Go, and only invoke differs between builds: it calls
// C by cgo, or with CGO_ENABLED=0 and the tag sluice_purego through purego.
package ibv
