package main

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"
	"time"
)

// Output of rstream 44, perftest 6.06 and UCX 1.22 on Soft-RoCE.
const (
	rstreamHeading = "name      bytes   xfers   iters   total       time     Gb/sec    usec/xfer\n"
	rstreamLat     = rstreamHeading + "custom    64      1       200     25k         0.15s      0.00     365.48\n"
	rstreamBW      = rstreamHeading + "custom    64k     100     1       12m         0.44s      0.24    2221.89\n"

	sendLat = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n" +
		" 64      200          203.47         917.90       353.68   \t       379.46      \t103.48 \t\t708.00  \t\t917.90 \n"

	sendBWHeading = " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n"
	sendBWLarge   = sendBWHeading + " 65536      600              0.00               56.99  \t\t   0.000912\n"
	sendBWSmall   = sendBWHeading + " 64         1000             0.00               0.52   \t\t   0.008563\n"

	ucxBW = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n  20,7.000,6573.248,6573.248,9.51,9.51,152,152\n"
)

func near(got, want float64) bool { return math.Abs(got/want-1) < 1e-3 }

func TestParseTools(t *testing.T) {
	roundTrip := &workload{kind: kindRoundTrip, size: 64}
	small, large := &workload{kind: kindWrite, size: 64}, &workload{kind: kindWrite, size: 64 << 10}
	for _, c := range []struct {
		parse  func(*workload, string) (sample, error)
		w      *workload
		output string
		mean   float64
	}{
		{parseRstream, roundTrip, rstreamLat, 730.96e-6},
		{parseRstream, large, rstreamBW, 2221.89e-6},
		{parseSendLat, roundTrip, sendLat, 758.92e-6},
		// The rate column is the witness that the bandwidth is in MiB.
		{parseBandwidth, large, sendBWLarge, 1.0 / 912},
		{parseBandwidth, large, strings.ReplaceAll(sendBWLarge, "MB", "MiB"), 1.0 / 912},
		{parseBandwidth, small, sendBWSmall, 1.0 / 8563},
		{parseUCX, large, ucxBW, 6573.248e-6},
		{parseUCX, small, ucxBW, 1.0 / 152},
		{parseUCX, roundTrip, ucxBW, 2.0 / 152},
	} {
		if s, err := c.parse(c.w, "banner\n"+c.output); err != nil || !near(s.mean, c.mean) {
			t.Errorf("got %v and error %v, want %v, from:\n%s", s.mean, err, c.mean, c.output)
		}
		heading, result, _ := strings.Cut(c.output, "\n")
		for _, bad := range []string{"", heading, heading + "\n", result, strings.NewReplacer("sec", "min", "_mr", "_bw").Replace(c.output)} {
			if s, err := c.parse(c.w, bad); err == nil {
				t.Errorf("got %v, want an error, from:\n%s", s.mean, bad)
			}
		}
	}
	if s, err := parseSendLat(roundTrip, sendLat); err != nil || !near(s.p50, 707.36e-6) || !near(s.p99, 1416e-6) {
		t.Errorf("ib_send_lat's percentiles: got %v and %v, error %v", s.p50, s.p99, err)
	}
}

func TestToolThatHangsIsWaitedForOnceAtMost(t *testing.T) {
	t.Setenv("VM_FABRIC", "rxe")
	for known, want := range map[bool]int{false: 1, true: 0} {
		starts := 0
		x := &tool{
			commands: func(trial, string, int) (server, client []string, err error) {
				starts++
				return []string{"sleep", "60"}, nil, nil
			},
			listening:  []string{"true"},
			hangsOnRXE: func(*workload) bool { return known },
		}
		w := &workload{size: 1}
		for range 3 {
			ctx, cancel := context.WithTimeoutCause(t.Context(), 50*time.Millisecond, errStalled)
			_, err := x.measure(ctx, trial{options: &options{host: "127.0.0.1"}, workload: w, contender: &contender{}})
			cancel()
			if !errors.Is(err, errStalled) {
				t.Errorf("got %v, want a stall", err)
			}
		}
		if starts != want {
			t.Errorf("known to hang: %v; started %d times, want %d", known, starts, want)
		}
	}
}
