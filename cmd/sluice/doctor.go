package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/survey"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const doctorHelp = `Usage: sluice doctor [--json] [--self-test] [ADDRESS]

Says whether this host can do RDMA, and what to fix if not. It exits with 1 if a
check fails. Run it as the user, and with the limits, of your service.

Given an address, it also dials it, and says which transport that gets and why.
Then only the dial and the self-test decide the exit code; TCP counts as failure.
`

type status string

const (
	good    status = "ok"
	warning status = "warn"
	failed  status = "fail"
)

type check struct {
	Name   string `json:"name"`
	Status status `json:"status"`
	Detail string `json:"detail"`
}

type diagnosis struct {
	OK        bool    `json:"ok"`
	Checks    []check `json:"checks"`
	RDMANets  string  `json:"rdma_nets"`
	Transport string  `json:"transport,omitempty"`
}

func (d *diagnosis) add(name string, s status, format string, args ...any) {
	d.Checks = append(d.Checks, check{name, s, fmt.Sprintf(format, args...)})
}

// A usablePort is active and has an address.
type usablePort struct {
	name     string
	addr     netip.Addr
	confines bool
}

func doctor(ctx context.Context, args []string, con console, h host) error {
	flags := flag.NewFlagSet("doctor", flag.ContinueOnError)
	asJSON := flags.Bool("json", false, "print the report as JSON")
	test := flags.Bool("self-test", false, "send a verified stream and a large RPC through each usable port")
	args, err := parse(flags, args, doctorHelp, con)
	if err != nil {
		return err
	}
	if len(args) > 1 {
		return usagef("give one address at most")
	}
	var target endpoint
	if len(args) == 1 {
		if target, err = parseEndpoint(args[0]); err != nil {
			return err
		}
	}

	var d diagnosis
	ports := d.examine(ctx, h)
	decisive := 0
	if len(args) == 1 {
		decisive = len(d.Checks)
		d.checkDial(ctx, target)
	}
	if *test {
		d.selfTests(ctx, ports, con.log)
	}
	d.OK = !slices.ContainsFunc(d.Checks[decisive:], func(c check) bool { return c.Status == failed })

	if *asJSON {
		err = writeJSON(con.out, d)
	} else {
		_, err = fmt.Fprint(con.out, d.text())
	}
	if err == nil && !d.OK {
		err = errors.New("a check failed; the report says what to fix")
	}
	return err
}

func (d *diagnosis) text() string {
	var b strings.Builder
	for _, c := range d.Checks {
		fmt.Fprintf(&b, "%-4s  %-20s %s\n", c.Status, c.Name, c.Detail)
	}
	if d.RDMANets != "" {
		fmt.Fprintf(&b, "\nIf you trust the users of the hosts on these networks, set:\nSLUICE_RDMA_NETS=%s\n", d.RDMANets)
	}
	return b.String()
}

func (d *diagnosis) examine(ctx context.Context, h host) (usable []usablePort) {
	provider, err := backend.RDMA(ctx)
	if err != nil {
		d.add("libraries", failed, "%v", err)
	} else {
		d.add("libraries", good, "libibverbs and librdmacm are loaded")
	}
	d.checkKernel(h)
	d.checkMemlock(h)
	if err != nil {
		return nil
	}
	devices, err := survey.All(ctx, provider)
	if err != nil {
		d.add("devices", failed, "%v", err)
		return nil
	}
	slices.SortFunc(devices, func(a, b survey.Device) int { return cmp.Compare(a.Name, b.Name) })
	for _, device := range devices {
		usable = append(usable, d.checkDevice(ctx, h, device)...)
	}
	switch known := h.glob("sys/class/infiniband/*"); {
	case len(usable) > 0:
		d.add("devices", good, "usable ports: %d", len(usable))
	case len(devices) > 0:
		d.add("devices", failed, "no port is usable; see the remedy for each")
	case len(known) > 0:
		d.add("devices", failed, "the kernel has /%s, but libibverbs does not list it; install its provider (on Debian: ibverbs-providers), and check /dev/infiniband", known[0])
	default:
		d.add("devices", failed, "%v", survey.ErrNoDevice)
	}
	return usable
}

// checkKernel looks for what the modules create, since they may be built in.
func (d *diagnosis) checkKernel(h host) {
	var missing []string
	for _, m := range [][2]string{{"ib_uverbs", "sys/class/infiniband_verbs"}, {"rdma_ucm", "sys/class/misc/rdma_cm"}} {
		if len(h.glob(m[1])) == 0 {
			missing = append(missing, m[0])
		}
	}
	if missing != nil {
		d.add("modules", failed, "not loaded; on a Linux host, run \"modprobe -a %s\"", strings.Join(missing, " "))
	} else {
		d.add("modules", good, "ib_uverbs and rdma_ucm are loaded")
	}

	const remedy = "give this user or container read and write access to /dev/infiniband"
	nodes := h.glob("dev/infiniband/uverbs*")
	if len(nodes) == 0 {
		d.add("permissions", failed, "there is no /dev/infiniband/uverbs*; once the host has a device, %s", remedy)
		return
	}
	// The nodes are not opened: that calls into a driver, which may be hung.
	for _, node := range append(nodes, "dev/infiniband/rdma_cm") {
		if err := mayUse(h.path(node)); err != nil {
			d.add("permissions", failed, "/%s: %v; %s", node, err, remedy)
			return
		}
	}
	d.add("permissions", good, "this user may use /dev/infiniband")
}

func (d *diagnosis) checkMemlock(h host) {
	const remedy = `raise it with "ulimit -l", systemd's LimitMEMLOCK or docker's --ulimit memlock`
	switch limit, limited := h.lockLimit(); {
	case !limited:
		d.add("memlock", good, "no limit binds this process")
	case limit < 1<<20:
		d.add("memlock", failed, "%d KiB is too little; %s", limit>>10, remedy)
	case limit < 8<<20:
		d.add("memlock", warning, "%d KiB is under the 8 MiB that Sluice is made for; %s", limit>>10, remedy)
	default:
		d.add("memlock", good, "%d MiB", limit>>20)
	}
}

func (d *diagnosis) checkDevice(ctx context.Context, h host, device survey.Device) (usable []usablePort) {
	if device.Err != nil {
		d.add(device.Name, failed, "%v", device.Err)
		return nil
	}
	about := "firmware " + cmp.Or(device.Firmware, "unknown")
	if device.Limits.KernelDriven {
		about = "software RDMA, good for a trial and not for speed"
	}
	if device.Limits.IWARP {
		about += "; iWARP is used only with the network \"rdma\" or SLUICE_TRANSPORTS=rdma"
	}
	d.add(device.Name, good, "%s", about)
	confines := device.Limits.Windows != verbs.NoWindows && !device.Limits.IWARP
	if confines {
		d.add(device.Name+" read", good, "READ can be confined to one connection")
	} else {
		d.add(device.Name+" read", warning, "READ cannot be confined to one connection, so large RPC bodies are streamed unless both ends set TrustPeers")
	}
	for _, p := range device.Ports {
		name, layer := fmt.Sprintf("%s/%d", device.Name, p.Number), "Ethernet"
		if p.InfiniBand {
			layer = "InfiniBand"
		}
		addrs, err := within(ctx, survey.Timeout, func(context.Context) ([]netip.Prefix, error) { return h.addresses(p), nil })
		if err == nil && len(addrs) == 0 {
			err = errors.New("give its interface an IP address (on InfiniBand, load ib_ipoib first)")
		}
		about := fmt.Sprintf("%s, %s, MTU %d, addresses %v", p.State, layer, p.MTU, addrs)
		// A spare port is common, so only the lack of any usable one is a failure.
		if err = cmp.Or(survey.CheckPort(p), err); err != nil {
			d.add(name, warning, "%s: %v", about, err)
			continue
		}
		d.add(name, good, "%s", about)
		usable = append(usable, usablePort{name, addrs[0].Addr(), confines})
		for _, a := range addrs {
			if network := a.Masked().String(); !slices.Contains(strings.Split(d.RDMANets, ","), network) {
				d.RDMANets = strings.TrimPrefix(d.RDMANets+","+network, ",")
			}
		}
	}
	return usable
}

// checkDial dials as a program with the default settings would.
func (d *diagnosis) checkDial(ctx context.Context, target endpoint) {
	c, err := within(ctx, dialTimeout+time.Second, func(ctx context.Context) (*conn.Conn, error) {
		c, err := target.dial(ctx, conn.Dialer{})
		if err == nil {
			_ = c.Close() // the server may have hung up first
		}
		return c, err
	})
	if err != nil {
		d.add("dial", failed, "%v", err)
		return
	}
	d.Transport = c.Transport().String()
	s := good
	if c.Transport() == conn.TCP && target.only != conn.TCP {
		s = failed
	}
	d.add("dial", s, "%s gets %s", target.address, explain(c, target))
}
