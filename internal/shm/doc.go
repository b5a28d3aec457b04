// Package shm is the provider that carries verbs between processes of one user
// on one Linux host, through shared memory, in pure Go.
//
// Each connection has a sealed memfd with one ring per direction, and a Unix
// socket that carries the handshake, wakes a sleeping peer and shows its death.
// The peer can write to the rings at any moment, so every value is read from
// them once and then checked. docs/protocol.md has the layout.
//
// The package also stands in for hardware, and enforces the strictest form of
// each rule that a device has.
package shm
