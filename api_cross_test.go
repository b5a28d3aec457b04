//go:build cross

package sluice

import (
	"strings"
	"testing"
)

// TestSameAPI compiles the library for five platforms, so it runs only under
// the tag that "make test-cross" sets.
func TestSameAPI(t *testing.T) {
	want := exportedAPI(t, "CGO_ENABLED=1")
	if len(want) == 0 {
		t.Fatal("found no exported name")
	}
	for _, target := range []string{"linux/amd64", "linux/386", "darwin/arm64", "windows/amd64"} {
		goos, goarch, _ := strings.Cut(target, "/")
		got := exportedAPI(t, "CGO_ENABLED=0", "GOOS="+goos, "GOARCH="+goarch)
		for _, line := range missingFrom(got, want) {
			if goarch != "386" || !strings.Contains(line, "netpollconn.") { // netpoll itself does not compile there
				t.Errorf("%s without cgo lacks: %s", target, line)
			}
		}
		for _, line := range missingFrom(want, got) {
			t.Errorf("%s without cgo adds: %s", target, line)
		}
	}
}
