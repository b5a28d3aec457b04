package main

import (
	"strings"
	"testing"
)

func TestJoinWorkload(t *testing.T) {
	out, err := bench(t, append(smokeArgs(), "-workloads", "join")...)
	if err != nil {
		t.Fatal(err)
	}
	wantLines(t, out, `sluice-sluice +\d`)
	if strings.Contains(out, plainTCP) {
		t.Errorf("a row that cannot join ran:\n%s", out)
	}
}
