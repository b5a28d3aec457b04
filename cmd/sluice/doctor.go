package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

const doctorHelp = `Usage: sluice doctor [--json] [--self-test] [--report FILE] [ADDRESS]

Says whether this host can do RDMA, and what to fix if not. It exits with 1 if a
check fails. It also says how Sluice waits here, by spinning or by parking, and why.
Run it as the user, and with the limits and the environment, of your service.

Given an address, it also dials it, and says which transport a busy connection
gets, and why. Then only the dial and the self-test decide the exit code; TCP counts
as failure.
`

type diagnosis struct {
	OK bool `json:"ok"`
	survey
	Transport    string         `json:"transport,omitempty"`
	Measurements []measurements `json:"measurements,omitempty"`
}

var errCheckFailed = errors.New("a check failed; the report says what to fix")

func doctor(ctx context.Context, args []string, con console, h host) error {
	flags := flag.NewFlagSet("doctor", flag.ContinueOnError)
	asJSON := flags.Bool("json", false, "print the report as JSON")
	test := flags.Bool("self-test", false, "check each usable port with real traffic, and time it")
	duration := flags.Duration("time", 200*time.Millisecond, "length of each measurement of the self-test, up to 1s")
	reportName := flags.String("report", "", "run the self-test, and write everything to this `file`, to attach to a bug")
	args, err := parse(flags, args, doctorHelp+addressHelp, con)
	switch {
	case err != nil:
		return err
	case len(args) > 1:
		return usagef("give one address at most")
	case *duration <= 0 || *duration > maxCompareTime:
		return usagef("--time is %v; it must be above 0 and at most %v", *duration, maxCompareTime)
	}
	var target endpoint
	if len(args) == 1 {
		target, err = parseEndpoint(args[0])
		if err != nil {
			return err
		}
	}
	report, err := createReport(*reportName, "doctor")
	if err != nil {
		return err
	}

	var d diagnosis
	var ports []usablePort
	d.survey, ports = takeSurvey(ctx, h)
	decisive := 0
	if len(args) == 1 {
		decisive = len(d.Checks)
		d.checkDial(ctx, target)
	}
	if *test || report != nil {
		d.selfTests(ctx, inspector{host: h, duration: *duration, log: con.log}, ports)
	}
	d.OK = d.Checks[decisive:].passed()

	if *asJSON {
		err = writeJSON(con.out, d)
	} else {
		_, err = fmt.Fprint(con.out, d.text())
	}
	report.section("This host", d.facts()+"\n"+d.text())
	err = errors.Join(err, report.finish(con))
	if err == nil && !d.OK {
		err = errCheckFailed
	}
	return err
}

const netsAdvice = `
For RDMA on the network "tcp", set SLUICE_RDMA_NETS=auto. That stands for the list
below, to which you can add networks behind a router. The network "sluice" needs neither.
SLUICE_RDMA_NETS=%s
`

func (d *diagnosis) text() string {
	text := d.Checks.text()
	for _, m := range d.Measurements {
		text += m.text()
	}
	if d.RDMANets != "" {
		text += fmt.Sprintf(netsAdvice, d.RDMANets)
	}
	return text
}

// checkDial dials as a program with the default settings would, and joins at once.
func (d *diagnosis) checkDial(ctx context.Context, target endpoint) {
	c, err := within(ctx, dialTimeout+time.Second, func(ctx context.Context) (*conn.Conn, error) {
		return target.dial(ctx, conn.Dialer{})
	})
	if err != nil {
		d.Checks.add("dial", failed, "%v", err)
		return
	}
	defer c.Close() // the server may have hung up first
	d.Transport = c.Transport().String()
	s := good
	if c.Transport() == conn.TCP && target.only != conn.TCP {
		s = failed
	}
	d.Checks.add("dial", s, "%s gets %s", target.address, explain(c, target))
}
