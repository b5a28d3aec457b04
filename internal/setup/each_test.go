package setup

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// An address's port says what a dial to it meets.
const (
	answers = iota + 1
	refuses
	silent
	// answersLate does not heed its context.
	answersLate
)

func TestDialEach(t *testing.T) {
	for name, tc := range map[string]struct {
		targets string
		timeout time.Duration
		want    string
		err     error
	}{
		"equal shares":          {"192.0.2.1:3 192.0.2.2:3 192.0.2.3:1", 9 * time.Second, "0s 3s 6s won:192.0.2.3:1", nil},
		"the least share":       {"192.0.2.1:3 192.0.2.2:3 192.0.2.3:1", 5 * time.Second, "0s 2s 4s won:192.0.2.3:1", nil},
		"the first error":       {"192.0.2.1:2 192.0.2.2:3", time.Second, "0s 0s", syscall.ECONNREFUSED},
		"a head start":          {"[2001:db8::1]:3 192.0.2.1:1", time.Minute, "0s 300ms won:192.0.2.1:1", nil},
		"none after a failure":  {"[2001:db8::1]:2 192.0.2.1:1", time.Minute, "0s 0s won:192.0.2.1:1", nil},
		"a prompt first family": {"[2001:db8::1]:1 192.0.2.1:1", time.Minute, "0s won:[2001:db8::1]:1", nil},
		"the first family's":    {"[2001:db8::1]:3 192.0.2.1:2", time.Minute, "0s 300ms", context.DeadlineExceeded},
		"a loser is closed":     {"[2001:db8::1]:4 192.0.2.1:1", time.Minute, "0s 300ms won:192.0.2.1:1 closed:[2001:db8::1]:4", nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var (
					mu      sync.Mutex
					events  []string
					targets []netip.AddrPort
				)
				note := func(words ...any) {
					mu.Lock()
					defer mu.Unlock()
					events = append(events, fmt.Sprint(words...))
				}
				for _, target := range strings.Fields(tc.targets) {
					targets = append(targets, netip.MustParseAddrPort(target))
				}
				ctx, cancel := context.WithTimeout(t.Context(), tc.timeout)
				defer cancel()
				start := time.Now()
				got, err := DialEach(ctx, targets, HeadStart, func(ctx context.Context, target netip.AddrPort) (netip.AddrPort, error) {
					note(time.Since(start))
					switch target.Port() {
					case refuses:
						return target, syscall.ECONNREFUSED
					case silent:
						<-ctx.Done()
						return target, ctx.Err()
					case answersLate:
						<-time.After(time.Second)
					}
					return target, nil
				}, func(late netip.AddrPort) { note("closed:", late) })
				if err == nil {
					note("won:", got)
				}
				<-time.After(time.Hour)
				mu.Lock()
				defer mu.Unlock()
				if !slices.Equal(events, strings.Fields(tc.want)) || !errors.Is(err, tc.err) {
					t.Errorf("got %v and %v, want %s and %v", events, err, tc.want, tc.err)
				}
			})
		})
	}
}
