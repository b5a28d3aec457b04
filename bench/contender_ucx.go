package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// UCX, through ucx_perftest. No one of its interfaces is the fastest at every size,
// so each has a row, and Sluice is ahead only if it is ahead of them all.
//
// In every row, as in Sluice's, each byte lands in the receiver's own buffer, and the
// clock stops after the receiver has the last one. Unlike Sluice's rows:
//   - Nothing checks the bytes.
//   - A worker belongs to one thread and takes no lock, and nothing notices a dead peer.
//   - A round trip answers from a second buffer that never changes. Sluice's server
//     sends back the bytes that it has just received.
//   - Up to 32 sends are unfinished at once, and UCX may read their buffer until they end.
//     Sluice's Write returns only when the caller may change its slice.
//   - There are no batches, so the rows of 64 B writes are UCX's message rate as well.
//
// The buffers are not passed as registered (-z). On shared memory, that would let the
// receiver read the sender's buffer in place, which an ordinary buffer does not allow.
func init() {
	// A byte stream, like conn. It has no rendezvous, so shared memory copies twice. Its
	// receiver takes one message's worth in a call, where Sluice's takes up to 64 KiB.
	stream := ucxTests{kindRoundTrip: "stream_lat", kindWrite: "stream_bw"}
	// Messages, with the receive posted ahead. The receiver fetches a large one from the
	// sender's buffer in one copy: through the kernel on shared memory, by READ on a device.
	tag := ucxTests{kindRoundTrip: "tag_lat", kindWrite: "tag_bw"}
	// Messages to a callback, which copies them out (-y). rcqp's rows read theirs in place.
	am := ucxTests{kindRoundTrip: "ucp_am_lat", kindWrite: "ucp_am_bw"}

	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		contenders = append(contenders, stream.row("ucx-stream", fabric), tag.row("ucx-tag", fabric), am.row("ucx-am", fabric, "-y"))
	}
	// On a device, a large tagged message is announced and then READ, as Sluice's bodies are.
	// The other rows spin. A software device needs the CPU too, so sleeping can win there.
	// Bare READs (ucp_get) and a sleeping round trip are left out: on Soft-RoCE they never end.
	sleeping := ucxTests{kindWrite: "tag_bw", kindPull: "tag_bw"}.row("ucx-tag-sleep", fabricRDMA, "-I", "-E", "sleep")
	sleeping.tool.hangsOnRXE = func(w *workload) bool { return w.size <= 64 }
	contenders = append(contenders, ucxTests{kindPull: "tag_bw"}.row("ucx-tag-read", fabricRDMA), sleeping)
}

func (c *contender) isUCX() bool { return strings.HasPrefix(c.name, "ucx-") }

// ucxTests names the test of ucx_perftest that stands for each kind of workload.
type ucxTests map[kind]string

func (tests ucxTests) row(name, fabric string, options ...string) *contender {
	return &contender{
		name: name, fabric: fabric,
		runs: func(w *workload) bool { return tests[w.kind] != "" },
		tool: &tool{
			debianPackage: "util-linux",
			// The server's control socket takes every address, and no option narrows it. A
			// device needs its host's network, which in the lab's VM leads nowhere.
			isolated: fabric == fabricSHM,
			commands: func(t trial, port string, n int) (server, client []string, err error) {
				executable := filepath.Join(t.ucx, "bin", "ucx_perftest")
				if _, err := exec.LookPath(executable); err != nil {
					return nil, nil, fmt.Errorf("%w (%w); run make build/ucx, or name UCX's folder with -ucx", errStalled, err)
				}
				env, host, err := ucxTransports(t)
				server = slices.Concat([]string{"env"}, env, []string{executable, "-p", port})
				window := map[kind]int{kindRoundTrip: 1, kindWrite: 32, kindPull: t.workload.calls.callers}[t.workload.kind]
				return server, slices.Concat(server, options, []string{
					"-t", tests[t.workload.kind], "-s", strconv.Itoa(t.workload.size), "-O", strconv.Itoa(window),
					"-n", strconv.Itoa(n), "-w", strconv.Itoa(n / 4), "-f", "-v", host,
				}), err
			},
			listening: []string{"ss", "-Hltn"},
			parse:     parseUCX,
		},
	}
}

// ucxTransports returns the variables that hold UCX to the trial's fabric, and the
// address of its control socket.
func ucxTransports(t trial) (env []string, host string, err error) {
	if t.fabric == fabricSHM {
		return []string{"UCX_TLS=sm,self"}, "127.0.0.1", nil
	}
	p, err := findRoCEPort(t.host)
	return []string{"UCX_TLS=rc", "UCX_NET_DEVICES=" + p.device + ":" + p.number, "UCX_IB_GID_INDEX=" + p.gid}, t.host, err
}

// parseUCX reads the overall message rate, which counts both messages of a round trip.
func parseUCX(w *workload, output string) (sample, error) {
	fields, err := resultUnder(strings.ReplaceAll(output, ",", " "), "avg_mr overall_mr", 8)
	if err != nil {
		return sample{}, err
	}
	if w.kind != kindRoundTrip && w.size > 10<<10 { // the rate is whole, and may have only two digits
		mebibytes, err := positive(fields[5])
		return meanOnly(float64(w.size) / (mebibytes * (1 << 20))), err
	}
	perSecond, err := positive(fields[7])
	if w.kind == kindRoundTrip {
		perSecond /= 2
	}
	return meanOnly(1 / perSecond), err
}
