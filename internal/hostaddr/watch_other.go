//go:build !linux

package hostaddr

// A Watch notices changes to the host's links and addresses, on Linux.
type Watch struct{}

// Changed reports whether anything may have changed since the last call.
func (*Watch) Changed() bool { return true }

// Close does nothing.
func (*Watch) Close() {}
