package conn

import (
	"reflect"
	"testing"
)

// The allocator adds a word, and rounds up to a size class. The next one would cost each connection 256 bytes more.
func TestConnectionFitsItsSizeClass(t *testing.T) {
	const class = 1536
	if size := reflect.TypeFor[connection]().Size(); size+8 > class {
		t.Errorf("a connection has %d bytes", size)
	}
}
