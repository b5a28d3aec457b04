// Package socket does to a TCP socket what package net cannot: I/O that never blocks, a
// watch that needs no goroutine, and a close that the peer's writes cannot spoil.
//
// Only Linux has fast paths, and so only Linux needs it.
package socket
