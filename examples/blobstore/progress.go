package main

import (
	"fmt"
	"log"
	"time"

	"github.com/sluice-rdma/sluice/rpc"
)

// A progress counts the bytes written to it, and reports at intervals. A transfer
// shorter than one interval prints nothing.
type progress struct {
	log      *log.Logger
	interval time.Duration
	verbose  bool

	done, total     int64 // total is negative if unknown
	began, reported time.Time
}

func (p *progress) begin() {
	p.done, p.began = 0, time.Now()
	p.reported = p.began
}

func (p *progress) Write(b []byte) (int, error) {
	p.done += int64(len(b))
	if p.interval > 0 && time.Since(p.reported) >= p.interval {
		p.reported = time.Now()
		p.report("")
	}
	return len(b), nil
}

func (p *progress) report(prefix string) {
	mebibytes, share := float64(p.done)/(1<<20), ""
	if p.total > 0 {
		share = fmt.Sprintf(" of %.1f MiB (%d%%)", float64(p.total)/(1<<20), p.done*100/p.total)
	}
	p.log.Printf("%s%.1f MiB%s, %.1f MiB/s", prefix, mebibytes, share, mebibytes/time.Since(p.began).Seconds())
}

func (p *progress) end(stats rpc.Stats) {
	if p.verbose || p.reported.After(p.began) {
		p.report("done: ")
	}
	if !p.verbose {
		return
	}
	p.log.Printf("%d bytes went by READ, and %d by stream", stats.SentByRead+stats.ReceivedByRead, stats.SentByStream+stats.ReceivedByStream)
	if stats.ReadOff != "" {
		p.log.Print("READ is off: ", stats.ReadOff)
	}
}
