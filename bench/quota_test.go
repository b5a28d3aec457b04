package main

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestQuotaFiles(t *testing.T) {
	for membership, want := range map[string]map[string]string{
		"0::/pod/a\n": {"/pod/a/cpu.max": "50000 100000\n"},
		"0::/../a\n":  {"/a/cpu.max": "50000 100000\n"},
		"3:cpuset:/\n2:cpu,cpuacct:/a\n0::/\n": {
			"/cpu,cpuacct/a/cpu.cfs_quota_us": "50000\n", "/cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
		},
		"3:cpuset:/\n": nil,
	} {
		if got := quotaFiles(membership, 0.5); !maps.Equal(got, want) {
			t.Errorf("%q: got %q, want %q", membership, got, want)
		}
	}
}

func needMountNamespace(t *testing.T) {
	under, err := showQuota(t.TempDir(), "0::/\n", 1)
	if err != nil {
		t.Fatal(err)
	}
	_, err = output(t.Context(), "", append(under, "true")...)
	if err != nil && strings.Contains(err.Error(), "unshare: ") {
		t.Skip("this machine grants no mount namespace: ", err)
	}
}

func TestShownQuotaIsPrivate(t *testing.T) {
	needMountNamespace(t)
	under, err := showQuota(t.TempDir(), "0::/shown-only\n", 4)
	if err != nil {
		t.Fatal(err)
	}
	file := filepath.Join(cgroupRoot, "shown-only", "cpu.max")
	got, err := output(t.Context(), "", append(under, "cat", file)...)
	if err != nil || got != "400000 100000" {
		t.Errorf("the child sees %q, with error %v", got, err)
	}
	if _, err := os.Stat(file); !os.IsNotExist(err) {
		t.Errorf("outside the namespace, %s gives %v", file, err)
	}
}

func TestQuotaWorkload(t *testing.T) {
	want := []string{`sluice-shm +\d.* \d+\.\d{3}$`, "The quota is shown to both processes, and not enforced"}
	if inVM() {
		want = []string{`contender .* throttled$`, `sluice-rdma +\d.*s +\d+\.\d%$`}
	} else {
		needMountNamespace(t)
	}
	out, err := bench(t, append(smokeArgs(), "-workloads", "wait-quota-half")...)
	if err != nil {
		t.Fatal(err)
	}
	wantLines(t, out, want...)
}

func TestThrottledSumsBothGroups(t *testing.T) {
	group := func(micros string) controlGroup {
		dir := t.TempDir()
		stat := "usage_usec 9\nnr_throttled 7\nthrottled_usec " + micros + "\nnr_bursts 0\n"
		if err := os.WriteFile(filepath.Join(dir, "cpu.stat"), []byte(stat), 0o666); err != nil {
			t.Fatal(err)
		}
		return controlGroup(dir)
	}
	got, err := controlGroups{group("500000"), group("250000")}.throttled()
	if err != nil || got != 0.75 {
		t.Errorf("got %v and error %v, want 0.75", got, err)
	}
}
