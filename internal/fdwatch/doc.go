// Package fdwatch calls a function when a descriptor becomes readable, with one
// goroutine for all descriptors. That goroutine waits in Go's own poller, and
// exists only while something is watched. The package is empty except on Linux.
package fdwatch
