// Blobstore is a small file-backed object store on Sluice's RPC: a server, and a
// client that puts, gets, lists, deletes and watches.
//
//	go build ./examples/blobstore
//	./blobstore serve data &
//	./blobstore put images/disk.img disk.img
//	./blobstore get -offset 4096 -length 512 images/disk.img - | xxd
//	./blobstore list images/
//	./blobstore watch images/ &
//	./blobstore delete images/disk.img
//
// On one Linux host it uses shared memory. For a device, give both ends
// "-network rdma -addr 10.1.0.5:7420". Flags go before the other arguments.
//
// # How bytes move
//
// An object moves in chunks of 1 MiB, four at a time, so its size is not bounded
// by memory, pinned or not. Each chunk is one call in the buffer form. The server
// pulls it into a pool buffer, which is page-aligned, and writes that buffer with
// O_DIRECT; a get is the reverse. Where the file system refuses O_DIRECT, the
// server says so and uses the page cache.
//
// # Guarantees
//
// A put is written to a file of its own, synced, and renamed into place, and the
// folder is synced before the put is acknowledged. So an object is never seen in
// part, and a get reads one version even if the key is replaced meanwhile. Keys
// are escaped into flat file names, and all access goes through an [os.Root].
//
// One folder takes one server at a time.
//
// # Watching
//
// A watch is a stream. It says "watching" on standard error, and from then on prints
// "put" or "delete", the size and the key of each change, in the order that they took
// effect. It fails when it may have missed one: when the server shuts down, or when it
// is too far behind. Then watch again, and list.
//
// # Restarts
//
// A server that gets SIGINT or SIGTERM finishes its calls, ends the watches and drops
// the transfers. With -wait, a client waits for a server that is absent, and a put from
// a file starts again, for ten tries in all. If only its acknowledgement was lost, such
// a put takes effect twice.
//
// # Authentication
//
// With -token-file, a server takes only clients whose -token-file holds the same
// secret. The token is not encrypted on its way. Without the flag, it takes any client.
//
// # Exit status
//
// 0 is success, 1 a failure, 2 a wrong command line, and 3 a key that does not exist.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/sluice-rdma/sluice/rpc"
)

const (
	exitFailure  = 1
	exitUsage    = 2
	exitNotFound = 3
)

const usage = `usage: blobstore serve  [flags] FOLDER
       blobstore put    [flags] KEY FILE    FILE may be - for standard input
       blobstore get    [flags] KEY FILE    FILE may be - for standard output
       blobstore list   [flags] [PREFIX]
       blobstore delete [flags] KEY
       blobstore watch  [flags] [PREFIX]
Add -h to a command for its flags`

var errUsage = errors.New(usage)

var commands = map[string]func(context.Context, *invocation) error{
	"serve": runServe, "put": runPut, "get": runGet, "list": runList, "delete": runDelete, "watch": runWatch,
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// An invocation is one command line, with the flags that all commands share.
type invocation struct {
	flags  *flag.FlagSet
	args   []string
	stdin  io.Reader
	stdout io.Writer
	log    *log.Logger

	network, addr string
	config        rpc.Config
	wait          bool
	token         string
}

func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	inv := &invocation{stdin: stdin, stdout: stdout, log: log.New(stderr, "blobstore: ", 0)}
	err := inv.dispatch(ctx, args)
	if err == nil {
		return 0
	}
	inv.log.Print(err)
	switch {
	case errors.Is(err, errUsage):
		return exitUsage
	case rpc.CodeOf(err) == rpc.NotFound:
		return exitNotFound
	}
	return exitFailure
}

func (inv *invocation) dispatch(ctx context.Context, args []string) error {
	if len(args) == 0 {
		return usageErrorf("no command")
	}
	command := commands[args[0]]
	switch {
	case args[0] == "help" || args[0] == "-h" || args[0] == "--help":
		_, err := fmt.Fprintln(inv.stdout, usage)
		return err
	case command == nil:
		return usageErrorf("unknown command %q", args[0])
	}
	inv.flags, inv.args = flag.NewFlagSet(args[0], flag.ContinueOnError), args[1:]
	inv.flags.SetOutput(io.Discard) // run prints the error
	inv.flags.StringVar(&inv.network, "network", "tcp", `"tcp" lets Sluice choose; "rdma" or "shm" demands that transport`)
	inv.flags.StringVar(&inv.addr, "addr", "127.0.0.1:7420", "the server's `address`")
	inv.flags.BoolVar(&inv.config.TrustPeers, "trust-peers", false, "allow READ on devices that cannot confine it, such as iWARP; set it on both ends")
	inv.flags.Func("token-file", "a `file` with a secret that the server demands of its clients; set it on both ends", func(name string) (err error) {
		inv.token, err = readToken(name)
		return err
	})
	if args[0] != "serve" {
		inv.flags.BoolVar(&inv.wait, "wait", false, "wait for a server that is absent, and start a put from a file again if the server restarts")
	}
	if err := command(ctx, inv); !errors.Is(err, flag.ErrHelp) {
		return err
	}
	inv.flags.SetOutput(inv.stdout)
	inv.flags.Usage()
	return nil
}

// parse reads the flags, and checks the number of arguments that follow them.
func (inv *invocation) parse(least, most int) error {
	if err := inv.flags.Parse(inv.args); errors.Is(err, flag.ErrHelp) {
		return err
	} else if err != nil {
		return usageErrorf("%v", err)
	}
	if n := inv.flags.NArg(); n < least || n > most {
		return usageErrorf("wrong number of arguments for %s: %q", inv.flags.Name(), inv.flags.Args())
	}
	return nil
}

func usageErrorf(format string, args ...any) error {
	return fmt.Errorf("%s\n%w", fmt.Sprintf(format, args...), errUsage)
}
