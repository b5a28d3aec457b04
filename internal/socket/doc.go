// Package socket does to a TCP socket what package net cannot: I/O that never waits, a mark
// in the stream that no payload can imitate, and questions to the kernel about its other end.
//
// Only Linux has fast paths. Elsewhere the package has just enough for a listener to serve
// dialers that greet.
package socket
