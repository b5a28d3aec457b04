package limits

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"
)

func TestMemoryIsTheLeastOfItsLimits(t *testing.T) {
	const self, host = "proc/self/cgroup", "proc/meminfo=MemTotal:    1000 kB\nMemFree: 1 kB"
	for name, c := range map[string]struct {
		files []string
		want  int64
	}{
		"nothing to read":       {nil, math.MaxInt64},
		"the host":              {[]string{host, self + "=0::/a", "@/a/memory.max=max"}, 1000 << 10},
		"a container":           {[]string{host, self + "=0::/", "@/memory.max=5000"}, 5000},
		"a tighter parent":      {[]string{host, self + "=0::/a/b", "@/a/b/memory.max=5000", "@/a/memory.max=4000"}, 4000},
		"a soft limit":          {[]string{host, self + "=0::/a", "@/a/memory.max=5000", "@/a/memory.high=3000"}, 3000},
		"version 1":             {[]string{host, self + "=3:cpu:/x\n2:memory:/a", "@/memory/a/memory.limit_in_bytes=2000", "@/cpu/x/memory.max=1"}, 2000},
		"version 1, no limit":   {[]string{host, self + "=2:memory:/", "@/memory/memory.limit_in_bytes=9223372036854771712"}, 1000 << 10},
		"only the root is seen": {[]string{host, self + "=2:memory:/docker/x", "@/memory/memory.limit_in_bytes=2000"}, 2000},
		"above the namespace":   {[]string{host, self + "=0::/../..", "@/memory.max=2000"}, 2000},
		"nonsense":              {[]string{host, self + "=what\n0::relative"}, 1000 << 10},
	} {
		files := fstest.MapFS{}
		for _, file := range c.files {
			path, text, _ := strings.Cut(strings.Replace(file, "@", "sys/fs/cgroup", 1), "=")
			files[path] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
		if got := memoryIn(files); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestNumber(t *testing.T) {
	path := filepath.Join(t.TempDir(), "number")
	if got := Number(path, 7); got != 7 {
		t.Errorf("a missing file gave %d", got)
	}
	for text, want := range map[string]int64{"12 34\n": 12, "max\n": 7, "": 7} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := Number(path, 7); got != want {
			t.Errorf("%q gave %d, want %d", text, got, want)
		}
	}
}

func TestRecentReadsAgainOnlyAfterSomeSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reads := 0
		recent := Recent(func() int { reads++; return reads })
		for i, want := range []int{1, 1, 2, 2, 3} {
			if got := recent(); got != want {
				t.Errorf("call %d gave the result of read %d, want %d", i, got, want)
			}
			time.Sleep(3 * time.Second)
		}
	})
}
