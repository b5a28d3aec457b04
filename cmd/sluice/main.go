// Command sluice checks a host for RDMA, measures a link, and bridges TCP
// programs to Sluice. Run "sluice help" for its use.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
)

const mainHelp = `Usage: sluice COMMAND [flags] [arguments]

  doctor   say whether this host can do RDMA, and what to fix
  perf     measure latency and throughput between two hosts, beside TCP
  proxy    bridge TCP to Sluice and back
  version  print the version, the commit and the wire formats

"sluice help COMMAND" describes one. The exit code is 0 for success, 1 for a
failure and 2 for a wrong command line.
`

const addressHelp = `
An address is HOST:PORT, which takes the best transport that both ends have.
Put rdma:// or shm:// before it to demand that transport, or tcp:// to allow no
other. With sluice:// at both ends, they agree on the best one over TCP, which
needs no setting and passes NAT and proxies. Every form needs the TCP port open.
`

// A usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// A console takes reports on out, and progress and logs on log.
type console struct{ out, log io.Writer }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(run(ctx, os.Args[1:], console{os.Stdout, os.Stderr}))
}

func run(ctx context.Context, args []string, con console) (exitCode int) {
	if len(args) == 0 {
		fmt.Fprint(con.log, mainHelp)
		return 2
	}
	if len(args) == 2 && args[0] == "help" {
		args = []string{args[1], "-h"}
	}
	var err error
	switch args[0] {
	case "help", "-h", "-help", "--help":
		fmt.Fprint(con.out, mainHelp)
	case "doctor":
		err = doctor(ctx, args[1:], con, thisHost())
	case "perf":
		err = perf(ctx, args[1:], con, thisHost())
	case "proxy":
		err = proxy(ctx, args[1:], con)
	case "version", "-version", "--version":
		err = version(args[1:], con)
	default:
		fmt.Fprintf(con.log, "sluice: there is no command %q\n\n%s", args[0], mainHelp)
		return 2
	}
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return 0
	}
	fmt.Fprintf(con.log, "sluice %s: %v\n", args[0], err)
	if errors.As(err, new(usageError)) {
		fmt.Fprintf(con.log, "See \"sluice help %s\".\n", args[0])
		return 2
	}
	return 1
}

// parse returns the arguments that are not flags. Flags may stand anywhere.
func parse(flags *flag.FlagSet, args []string, help string, con console) (rest []string, err error) {
	flags.SetOutput(io.Discard)
	for {
		switch err := flags.Parse(args); {
		case errors.Is(err, flag.ErrHelp):
			fmt.Fprintln(con.out, help)
			flags.SetOutput(con.out)
			flags.PrintDefaults()
			return nil, err
		case err != nil:
			return nil, usageError{err}
		case flags.NArg() == 0:
			return rest, nil
		}
		rest, args = append(rest, flags.Arg(0)), flags.Args()[1:]
	}
}

func writeJSON(w io.Writer, report any) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(report)
}
