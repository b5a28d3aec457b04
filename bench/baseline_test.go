package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
)

func wantLines(t *testing.T, out string, patterns ...string) {
	t.Helper()
	for _, want := range patterns {
		if !regexp.MustCompile("(?m)^" + want).MatchString(out) {
			t.Errorf("want %s in:\n%s", want, out)
		}
	}
}

// The test binary stands in for a baseline, which would take long to compile.
func TestAgainstAnotherBuild(t *testing.T) {
	if inVM() {
		t.Skip("it does not depend on the fabric")
	}
	dir := t.TempDir()
	old, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	out, err := bench(t, "-against", old, "-rounds", "1", "-scale-rounds", "1", "-duration", "1ms", "-connections", "10",
		"-workloads", "^(rtt-64|scale)$", "-contenders", "sluice-shm", "-profile-client", dir)
	if err != nil {
		t.Fatal(err)
	}
	wantLines(t, out,
		`sluice-shm@\S+ +\d.* \d+\.\d\dx `,
		`sluice-shm against sluice-shm@\S+: mean \d+\.\d\dx \[`,
		`sluice-shm@\S+ +10 +1 B +\d+/s`,
		`  idle CPU +\S+x \[`)
	profiles, err := filepath.Glob(filepath.Join(dir, filepath.Base(old), "rtt-64.sluice-shm.1.client.pprof"))
	if err != nil || len(profiles) != 1 {
		t.Errorf("the baseline's profiles are %v, with error %v", profiles, err)
	}
}

func TestBaselineRowsRunTheBaseline(t *testing.T) {
	stub := filepath.Join(t.TempDir(), "stub")
	if err := os.WriteFile(stub, []byte("#!/bin/sh\necho 42 0 0 0 0 NaN\n"), 0o777); err != nil {
		t.Fatal(err)
	}
	w, has, lacks := &workload{name: "w"}, &contender{name: "has"}, &contender{name: "lacks"}
	b := &baseline{stub, catalog{"old", []string{rowKey(w, has)}}}
	field := b.addRows(w, []*contender{has, lacks})
	if len(field) != 3 || field[1].name != "has@old" {
		t.Fatalf("got %d rows, of which the second is %s", len(field), field[1].name)
	}
	s, err := trial{options: &options{baseline: b}, workload: w, contender: field[1]}.measure(t.Context())
	if err != nil || s.mean != 42 {
		t.Errorf("got %v and error %v, want the stub's 42", s.mean, err)
	}
}

func TestBuildsTakeTurnsGoingFirst(t *testing.T) {
	o := &options{baseline: &baseline{}}
	for n := 2; n <= 5; n++ {
		first := 0
		for round := range 10 {
			var order []int
			for i := range n {
				order = append(order, o.turn(round, i, n))
			}
			if len(slices.Compact(slices.Sorted(slices.Values(order)))) != n {
				t.Errorf("a round of %d rows runs %v", n, order)
			}
			if slices.Index(order, 0) < slices.Index(order, 1) {
				first++
			}
		}
		if first != 5 {
			t.Errorf("of %d rows, this build goes first in %d of 10 rounds", n, first)
		}
	}
}

func TestCompare(t *testing.T) {
	ones := slices.Repeat([]float64{1}, 9)
	for _, c := range []struct {
		costs, reference []float64
		want             string
	}{
		{ones[:3], []float64{2, 4, 3}, "3.00x [2.00 .. 4.00]"},
		{ones[:2], []float64{0.25, 4}, "1.00x [0.25 .. 4.00]"},
		{ones, []float64{0.1, 2, 2, 2, 3, 4, 4, 5, 90}, "3.00x [2.00 .. 5.00] better"},
		{ones[:6], []float64{0.9, 1, 1, 1, 1.1, 1.2}, "1.00x [0.90 .. 1.20] within noise"},
		// Drift that both builds share hides nothing.
		{[]float64{2, 20, 4, 40, 2, 2}, []float64{1, 10, 2, 20, 1, 1}, "0.50x [0.50 .. 0.50] WORSE"},
		{[]float64{0}, []float64{0}, "1.00x [1.00 .. 1.00]"},
	} {
		if got := compare(c.costs, c.reference).String(); got != c.want {
			t.Errorf("%v against %v: got %q, want %q", c.costs, c.reference, got, c.want)
		}
	}
	for n, want := range map[int]int{1: 0, 5: 0, 6: 1, 8: 1, 9: 2, 20: 6, 100: 40} {
		if got := intervalRank(n); got != want {
			t.Errorf("intervalRank(%d) = %d, want %d", n, got, want)
		}
	}
}
