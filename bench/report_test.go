package main

import (
	"strings"
	"testing"
	"time"
)

func TestTable(t *testing.T) {
	var out strings.Builder
	w := &workload{name: "w", title: "Writes", size: 1000, figure: throughput}
	err := printTable(&out, w, []row{
		{&contender{name: "ours", subject: true}, []sample{
			{4e-6, 1e-7, 3e-6, 2e-6, 0, 0}, {1e-6, 2e-7, 1e-6, 2e-6, 1, 0}, {2e-6, 9e-7, 2e-6, 9e-6, 0, 0},
		}, 0},
		{&contender{name: "theirs"}, []sample{meanOnly(4e-6), meanOnly(6e-6)}, 1},
		{&contender{name: "stuck"}, nil, 3},
	})
	if err != nil {
		t.Fatal(err)
	}
	got := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{
		"ours 500 MB/s - 250 MB/s .. 1.00 GB/s 200 ns 2.00 µs 2.00 µs 0.000",
		"theirs 200 MB/s 2.50x 167 MB/s .. 250 MB/s - - - -",
		"theirs gave no result in 1 of 3 rounds",
		"stuck gave no result in 3 of 3 rounds",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("want %q in:\n%s", want, &out)
		}
	}
}

func TestPercentile(t *testing.T) {
	times := make([]time.Duration, 200)
	for i := range times {
		times[i] = time.Duration(i + 1)
	}
	if p50, p99, only := percentile(times, 50), percentile(times, 99), percentile(times[:1], 99); p50 != 100 || p99 != 198 || only != 1 {
		t.Errorf("got %d, %d and %d, want 100, 198 and 1", p50, p99, only)
	}
}

func rowOf(c contender, means ...float64) row {
	r := row{contender: &c}
	for _, mean := range means {
		r.samples = append(r.samples, meanOnly(mean))
	}
	return r
}

func TestRatioToUCXsBestInterface(t *testing.T) {
	var out strings.Builder
	ours := rowOf(contender{name: "ours", subject: true}, 2, 4, 9)
	err := printBesideUCX(&out, []result{
		{&workload{name: "with"}, []row{
			ours, rowOf(contender{name: "ring"}, 0.1), rowOf(contender{name: "ucx-stuck"}),
			rowOf(contender{name: "ucx-steady"}, 6, 6, 6), rowOf(contender{name: "ucx-lucky"}, 1, 8, 8),
		}},
		{&workload{name: "without"}, []row{ours}},
	})
	got := strings.Join(strings.Fields(out.String()), " ")
	if want := "against with ours 1.50x ucx-steady 0.50x ucx-lucky"; err != nil || !strings.HasSuffix(got, want) {
		t.Errorf("want %q, and got error %v and:\n%s", want, err, &out)
	}
}

func TestCostsAreMultiplesOfTCPs(t *testing.T) {
	got := costsBesideTCP(&workload{figure: latency}, []row{
		{contender: &contender{name: "ours", subject: true}, samples: []sample{{mean: 3, cpu: 8}}},
		{contender: &contender{name: plainTCP}, samples: []sample{{mean: 2, cpu: 4}}},
	})
	if want := "ours takes 2.00x [2.00 .. 2.00] of go-tcp's CPU time, and 1.50x [1.50 .. 1.50] of its time.\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
