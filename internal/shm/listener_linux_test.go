package shm

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An observer is the handler of a listener or an endpoint.
type observer struct {
	requests chan verbs.Endpoint
	dropped  chan error
}

func (o observer) Request(ep verbs.Endpoint, _ verbs.ConnParams) { o.requests <- ep }
func (o observer) Dropped(err error)                             { o.dropped <- err }
func (o observer) Failed(err error)                              { o.dropped <- err }
func (observer) Completions()                                    {}
func (observer) Event(verbs.Event)                               {}

func await[T any](t *testing.T, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(time.Minute):
		t.Fatal("nothing came")
	}
	return v
}

func listen(t *testing.T) (netip.AddrPort, observer) {
	l, err := provider{}.Bind(netip.MustParseAddrPort("127.0.0.1:0"), false)
	must(t, err)
	t.Cleanup(func() { must(t, l.Close()) })
	o := observer{make(chan verbs.Endpoint, 16), make(chan error, 16)}
	must(t, l.Listen(o))
	return l.Addr(), o
}

// resolve returns a dialer that has connected its socket and said nothing.
func resolve(t *testing.T, addr netip.AddrPort) *endpoint {
	ep, err := provider{}.Resolve(t.Context(), netip.AddrPort{}, addr)
	must(t, err)
	t.Cleanup(func() { must(t, ep.Destroy()) })
	return ep.(*endpoint)
}

func createQP(ep verbs.Endpoint) error {
	if _, err := ep.CreateCQ(2); err != nil {
		return err
	}
	_, _, err := ep.CreateQP(verbs.Caps{SendDepth: 1, RecvDepth: 1}, observer{})
	return err
}

func checkDialWorks(t *testing.T, addr netip.AddrPort, o observer) {
	t.Helper()
	e := resolve(t, addr)
	must(t, createQP(e))
	must(t, e.Connect(verbs.ConnParams{ReadDepth: 1}))
	request := await(t, o.requests)
	if request.RemoteAddr() != e.local {
		t.Errorf("the request is from %v, want %v", request.RemoteAddr(), e.local)
	}
	must(t, errors.Join(createQP(request), request.Destroy()))
}

func TestSilentDialersBlockNobody(t *testing.T) {
	addr, o := listen(t)
	for range 20 {
		resolve(t, addr)
	}
	checkDialWorks(t, addr, o)
	if len(o.dropped) > 0 {
		t.Errorf("the dial had to wait for this: %v", <-o.dropped)
	}
}

func TestBadGreetingIsDropped(t *testing.T) {
	addr, o := listen(t)
	memfd, err := createSegment()
	must(t, err)
	t.Cleanup(func() { must(t, unix.Close(memfd)) })
	with := func(at int, b byte) []byte {
		wire := greeting{kind: greetConnect, dialed: addr}.encode()
		wire[at] = b
		return wire
	}
	good, one := with(0, greetingMagic[0]), unix.UnixRights(memfd)
	for name, tc := range map[string]struct {
		wire, rights []byte
		want         string
	}{
		"another protocol":  {[]byte("GET / HTTP/1.1\r\n\r\n"), nil, "does not speak"},
		"truncated":         {good[:40], one, "does not speak"},
		"wrong magic":       {with(0, 'X'), one, "does not speak"},
		"later layout":      {with(4, 2), one, "layout 2"},
		"an answer":         {with(5, byte(greetAccept)), one, "does not speak"},
		"long private data": {with(7, verbs.MaxPrivateSize+1), one, "does not speak"},
		"no memfd":          {good, nil, "does not speak"},
		"three memfds":      {good, unix.UnixRights(memfd, memfd, memfd), "does not speak"},
	} {
		t.Run(name, func(t *testing.T) {
			must(t, unix.Sendmsg(resolve(t, addr).fd, tc.wire, tc.rights, nil, 0))
			if err := await(t, o.dropped); !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got %v, want %q", err, tc.want)
			}
			checkDialWorks(t, addr, o)
		})
	}
}

func TestMemoryThatCouldFaultIsRefused(t *testing.T) {
	addr, o := listen(t)
	for name, tc := range map[string]struct {
		size  int64
		seals int
	}{
		"unsealed":   {segmentSize, 0},
		"can shrink": {segmentSize, seals &^ unix.F_SEAL_SHRINK},
		"too small":  {segmentSize - 4096, seals},
	} {
		t.Run(name, func(t *testing.T) {
			e := resolve(t, addr)
			var err error
			e.memfd, err = unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
			must(t, err)
			must(t, unix.Ftruncate(e.memfd, tc.size))
			_, err = unix.FcntlInt(uintptr(e.memfd), unix.F_ADD_SEALS, tc.seals)
			must(t, err)
			must(t, sendGreeting(e.fd, greeting{kind: greetConnect, dialed: addr}, unix.UnixRights(e.memfd)))
			request := await(t, o.requests)
			if err := createQP(request); err == nil || !strings.Contains(err.Error(), "not a sealed memfd") {
				t.Errorf("CreateQP gave %v", err)
			}
			must(t, request.Destroy())
		})
	}
}

// The rules are TCP's, and hold whichever listener comes first.
func TestListenersOnOnePort(t *testing.T) {
	bind := func(host string, port uint16) (verbs.Listener, error) {
		host, v6only := strings.CutSuffix(host, " only")
		return provider{}.Bind(netip.AddrPortFrom(netip.MustParseAddr(host), port), v6only)
	}
	for _, tc := range []struct {
		a, b  string
		clash bool
	}{
		{"127.0.0.1", "127.0.0.1", true},
		{"127.0.0.1", "0.0.0.0", true},
		{"127.0.0.2", "0.0.0.0", true},
		{"127.0.0.1", "::", true},
		{"::1", "::", true},
		{"::1", ":: only", true},
		{"0.0.0.0", "::", true},
		{":: only", "::", true},
		{"127.0.0.1", "127.0.0.2", false},
		{"127.0.0.1", ":: only", false},
		{"0.0.0.0", ":: only", false},
		{"::1", "0.0.0.0", false},
	} {
		for _, hosts := range [][2]string{{tc.a, tc.b}, {tc.b, tc.a}} {
			first, err := bind(hosts[0], 0)
			must(t, err)
			second, err := bind(hosts[1], first.Addr().Port())
			if tc.clash && !errors.Is(err, unix.EADDRINUSE) || !tc.clash && err != nil {
				t.Errorf("%s after %s gave %v", hosts[1], hosts[0], err)
			}
			if err == nil {
				must(t, second.Close())
			}
			must(t, first.Close())
		}
	}
}
