package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// quotaPeriod is in microseconds. It is the kernel's default, and Kubernetes's.
	quotaPeriod = 100_000
)

func inVM() bool { return os.Getenv("VM_FABRIC") != "" && os.Getenv("RDMA_ADDR") != "" }

// underQuota enforces the quota in the lab's VM. Any other machine's control groups
// are not the benchmark's to change, so there it only shows the processes one.
func (t trial) underQuota(ctx context.Context) (sample, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return sample{}, fmt.Errorf("this workload needs Linux: %w", err)
	}
	// The variables alone could be set anywhere; lab/rdma-vm also starts its command in this group.
	if inVM() && string(membership) == "0::/job\n" {
		return t.underEnforcedQuota(ctx)
	}
	dir, err := os.MkdirTemp("", "sluice-quota-")
	if err != nil {
		return sample{}, err
	}
	defer os.RemoveAll(dir)
	under, err := showQuota(dir, string(membership), t.workload.setting.quota)
	if err != nil {
		return sample{}, err
	}
	s, err := t.inClient(ctx, under...)
	if err != nil {
		return s, fmt.Errorf("under a quota, which needs unshare and either root or user namespaces: %w", err)
	}
	return s, nil
}

// showQuota writes a quota's files in dir. It returns a command that runs its
// arguments in a private mount namespace, where those files hide cgroupRoot.
func showQuota(dir, membership string, cpus float64) ([]string, error) {
	files := quotaFiles(membership, cpus)
	if files == nil {
		return nil, errors.New("/proc/self/cgroup names no group that could have a CPU quota")
	}
	for name, content := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, []byte(content), 0o666)); err != nil {
			return nil, err
		}
	}
	under := []string{"unshare", "--mount", "--propagation", "private"}
	if os.Geteuid() != 0 {
		under = append(under, "--map-root-user")
	}
	script := fmt.Sprintf(`mount -n -t tmpfs quota %[1]s && cp -R "$0"/. %[1]s && exec "$@"`, cgroupRoot)
	return append(under, "sh", "-c", script, dir), nil
}

// quotaFiles returns the files under cgroupRoot that give a quota to a process with
// this /proc/self/cgroup. Where both versions are mounted, version 1 has the controller.
func quotaFiles(membership string, cpus float64) (files map[string]string) {
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 {
			continue
		}
		controllers, group := fields[1], filepath.Join("/", fields[2])
		if slices.Contains(strings.Split(controllers, ","), "cpu") {
			return map[string]string{
				filepath.Join("/", controllers, group, "cpu.cfs_quota_us"):  fmt.Sprintln(int(cpus * quotaPeriod)),
				filepath.Join("/", controllers, group, "cpu.cfs_period_us"): fmt.Sprintln(quotaPeriod),
			}
		}
		if controllers == "" {
			files = map[string]string{filepath.Join(group, "cpu.max"): cpuMax(cpus)}
		}
	}
	return files
}

func cpuMax(cpus float64) string { return fmt.Sprintln(int(cpus*quotaPeriod), quotaPeriod) }

// A controlGroup is the folder of a cgroup v2 group, or empty for none.
type controlGroup string

type controlGroups struct{ Client, Server controlGroup }

func (t trial) underEnforcedQuota(ctx context.Context) (_ sample, err error) {
	if err := os.WriteFile(filepath.Join(cgroupRoot, "cgroup.subtree_control"), []byte("+cpu"), 0); err != nil {
		return sample{}, err
	}
	for _, group := range []*controlGroup{&t.groups.Client, &t.groups.Server} {
		dir, mkdirErr := os.MkdirTemp(cgroupRoot, "bench-")
		if mkdirErr != nil {
			return sample{}, mkdirErr
		}
		defer func() { err = errors.Join(err, os.Remove(dir)) }()
		if err := os.WriteFile(filepath.Join(dir, "cpu.max"), []byte(cpuMax(t.workload.setting.quota)), 0); err != nil {
			return sample{}, err
		}
		*group = controlGroup(dir)
	}
	return t.inClient(ctx, t.groups.Client.enter()...)
}

// enter returns a command that runs its arguments in the group. Go reads its quota
// when it starts, so a process cannot move itself there.
func (g controlGroup) enter() []string {
	if g == "" {
		return nil
	}
	return []string{"sh", "-c", `echo 0 >"$0"/cgroup.procs && exec "$@"`, string(g)}
}

// throttled returns the seconds for which both groups have been throttled so far,
// or NaN if there are none.
func (g controlGroups) throttled() (float64, error) {
	if g.Client == "" {
		return math.NaN(), nil
	}
	var total float64
	for _, group := range []controlGroup{g.Client, g.Server} {
		stat, err := os.ReadFile(filepath.Join(string(group), "cpu.stat"))
		if err != nil {
			return 0, err
		}
		_, rest, _ := strings.Cut(string(stat), "\nthrottled_usec ")
		var micros float64
		if _, err := fmt.Sscan(rest, &micros); err != nil {
			return 0, fmt.Errorf("%s/cpu.stat has no throttled_usec: %w", group, err)
		}
		total += micros / 1e6
	}
	return total, nil
}
