package main

import (
	"cmp"
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/sluice-rdma/sluice/internal/wire"
)

const versionHelp = `Usage: sluice version [--json]

Prints the version and commit of this program, how it was built, and the versions
of the wire formats that it speaks.
`

// A build says which program this is.
type build struct {
	Version  string       `json:"version"`
	Commit   string       `json:"commit,omitempty"`
	Modified bool         `json:"modified,omitempty"`
	Go       string       `json:"go"`
	Platform string       `json:"platform"`
	Cgo      bool         `json:"cgo"`
	Purego   bool         `json:"purego,omitempty"`
	Wire     wireVersions `json:"wire"`
}

// wireVersions are those of docs/protocol.md. A test holds that of RPC against it.
type wireVersions struct {
	Connection int `json:"connection"`
	RPC        int `json:"rpc"`
}

func thisBuild() build {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		info = new(debug.BuildInfo)
	}
	return describeBuild(info)
}

// describeBuild picks its settings, because the others can hold paths and linker flags.
func describeBuild(info *debug.BuildInfo) build {
	b := build{
		Version: cmp.Or(info.Main.Version, "(devel)"), Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH,
		Wire: wireVersions{Connection: wire.Version, RPC: 2},
	}
	for _, s := range info.Settings {
		switch s.Key {
		case "vcs.revision":
			b.Commit = s.Value
		case "vcs.modified":
			b.Modified = s.Value == "true"
		case "CGO_ENABLED":
			b.Cgo = s.Value == "1"
		case "-tags":
			b.Purego = slices.Contains(strings.Split(s.Value, ","), "sluice_purego")
		}
	}
	return b
}

func (b build) text() string {
	commit, cgo := cmp.Or(b.Commit, "not recorded"), "without cgo, so with no RDMA"
	if b.Modified {
		commit += ", with local changes"
	}
	if b.Cgo {
		cgo = "with cgo"
	} else if b.Purego {
		cgo = "without cgo, with the tag sluice_purego"
	}
	return fact("sluice", b.Version) + fact("commit", commit) + fact("built", fmt.Sprintf("by %s for %s, %s", b.Go, b.Platform, cgo)) +
		fact("wire", fmt.Sprintf("connection %d, rpc %d", b.Wire.Connection, b.Wire.RPC))
}

func version(args []string, con console) error {
	flags := flag.NewFlagSet("version", flag.ContinueOnError)
	asJSON := flags.Bool("json", false, "print it as JSON")
	args, err := parse(flags, args, versionHelp, con)
	switch {
	case err != nil:
		return err
	case len(args) > 0:
		return usagef("it takes no argument")
	case *asJSON:
		return writeJSON(con.out, thisBuild())
	}
	_, err = fmt.Fprint(con.out, thisBuild().text())
	return err
}
