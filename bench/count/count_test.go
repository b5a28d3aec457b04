//go:build linux && amd64 && !race

package main

import (
	"os"
	"strings"
	"testing"
)

func TestMain(m *testing.M) {
	if os.Getenv(roleVariable) != "" {
		main()
	}
	os.Exit(m.Run())
}

func TestCountHasTheLibraryAndNotTheDevice(t *testing.T) {
	counts, err := measure("-size", "64")
	if err != nil {
		t.Fatal(err)
	}
	for name := range counts {
		if strings.Contains(name, "softqp") || strings.HasSuffix(name, ".message") {
			t.Errorf("%s was counted", name)
		}
	}
	for _, name := range []string{"Write", "Read"} {
		if n := counts["github.com/sluice-rdma/sluice/conn.(*Conn)."+name]; n < messages {
			t.Errorf("%s took %d instructions for %d messages", name, n, messages)
		}
	}
}
