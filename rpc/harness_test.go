package rpc

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestMain(m *testing.M) {
	// The software queue pair locks no memory, so a user's limit on that need not starve parallel tests.
	if !testenv.InVM() {
		pool.Default().SetLimit(1 << 30)
	}
	testenv.Main(m)
}

const (
	kib = 1 << 10
	mib = 1 << 20
)

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// A carrier is a kind of connection that calls can run on.
type carrier struct {
	name, network, anyPort string
	listen                 func(network, address string) (net.Listener, error)
	dial                   dialFunc
}

var (
	fabric = carrierOn(testenv.Current(), conn.Config{}, backend.Set{})
	// card has READ: it is the fabric, or the software provider where that is shared memory.
	card   = carrierOn(testenv.RDMA(), conn.Config{}, backend.Set{})
	tcp    = carrier{"tcp", "tcp", "127.0.0.1:0", net.Listen, new(net.Dialer).DialContext}
	secure = carrier{"tls", fabric.network, fabric.anyPort, listenTLS, dialTLS}
)

// carrierOn returns a fabric with the given settings, provider and pool. What set leaves nil is
// the fabric's own.
func carrierOn(f testenv.Fabric, cfg conn.Config, set backend.Set) carrier {
	set.RDMA, set.Loopback = cmp.Or(set.RDMA, f.Backend().RDMA), f.Backend().Loopback
	testenv.Inject(&cfg, set)
	listen := func(network, address string) (net.Listener, error) {
		return (&conn.ListenConfig{Config: cfg}).Listen(context.Background(), network, address)
	}
	return carrier{f.Name, f.Network, f.AnyPort(), listen, (&conn.Dialer{Config: cfg}).DialContext}
}

// reads reports whether large bodies go by READ.
func (on carrier) reads() bool { return on.name == card.name }

func (on carrier) listener(t testing.TB, address string) net.Listener {
	t.Helper()
	l, err := on.listen(on.network, address)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// connect returns a connection that the caller must close.
func (on carrier) connect(t testing.TB, address string) net.Conn {
	t.Helper()
	c, err := on.dial(patient(t), on.network, address)
	must(t, err)
	return c
}

// fixedClient returns a client that cannot hide a lost connection by dialling again.
func (on carrier) fixedClient(t testing.TB, address string, cfg Config) *Client {
	t.Helper()
	c := NewClient(on.connect(t, address), &ClientConfig{Config: cfg})
	t.Cleanup(func() { must(t, c.Close()) })
	mustEcho(t, c, 8)
	return c
}

var tlsConfig = sync.OnceValues(func() (*tls.Config, error) {
	key := ed25519.NewKeyFromSeed(noise(1, ed25519.SeedSize))
	template := &x509.Certificate{DNSNames: []string{"sluice.test"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.NewChaCha8([32]byte{}), template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AddCert(leaf)
	return &tls.Config{ServerName: "sluice.test", RootCAs: roots, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}, nil
})

func listenTLS(network, address string) (net.Listener, error) {
	cfg, err := tlsConfig()
	if err != nil {
		return nil, err
	}
	l, err := fabric.listen(network, address)
	if err != nil {
		return nil, err
	}
	return tls.NewListener(l, cfg), nil
}

func dialTLS(ctx context.Context, network, address string) (net.Conn, error) {
	cfg, err := tlsConfig()
	if err != nil {
		return nil, err
	}
	c, err := fabric.dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return tls.Client(c, cfg), nil
}

// onCarriers runs test on each carrier. The guest is slow, and adds nothing to
// what the host shows of TCP and TLS.
func onCarriers(t *testing.T, test func(*testing.T, carrier)) {
	all := []carrier{fabric}
	if !testenv.InVM() && !testenv.Modelled() {
		all = append(all, card, tcp, secure)
	}
	for _, on := range all {
		t.Run(on.name, func(t *testing.T) { test(t, on) })
	}
}

// A service is a server that is listening, with the methods "echo" and "echo-buffers".
type service struct {
	*Server
	on      carrier
	address string
}

func (on carrier) serve(t testing.TB, cfg *ServerConfig) *service {
	t.Helper()
	return on.serveAt(t, on.anyPort, cfg)
}

func (on carrier) serveAt(t testing.TB, address string, cfg *ServerConfig) *service {
	t.Helper()
	l := on.listener(t, address)
	return &service{serveOn(t, l, cfg), on, l.Addr().String()}
}

func serveOn(t testing.TB, l net.Listener, cfg *ServerConfig) *Server {
	s := NewServer(cfg)
	s.HandleFunc("echo", echo)
	s.HandleBuffers("echo-buffers", echoBuffers)
	served := start(func() error { return s.Serve(l) })
	t.Cleanup(func() {
		must(t, s.Close())
		if err := await(t, served); !errors.Is(err, ErrServerClosed) && !errors.Is(err, faulty.ErrRemoved) {
			t.Errorf("Serve returned %v", err)
		}
		must(t, s.Shutdown(patient(t))) // no handler is left behind
	})
	return s
}

func (s *service) client(t testing.TB, given *ClientConfig) *Client {
	t.Helper()
	var cfg ClientConfig
	if given != nil {
		cfg = *given
	}
	if cfg.Dial == nil {
		cfg.Dial = s.on.dial
	}
	c, err := Dial(patient(t), s.on.network, s.address, &cfg)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

// session returns the server's end of the connection that was dialled from addr.
func (s *service) session(t testing.TB, addr net.Addr) *serverSession {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	for ss := range s.sessions {
		if ss.conn.RemoteAddr().(*net.TCPAddr).Port == addr.(*net.TCPAddr).Port {
			return ss
		}
	}
	t.Fatalf("the server has no connection from %v", addr)
	return nil
}

// markQuick makes the next call of method run on the read loop, however slow the machine is.
func (s *service) markQuick(method string) { (*s.handlers.Load())[method].debt.Store(0) }

// markKnown lets any number of calls of method run before the first has answered.
func (s *service) markKnown(method string) { (*s.handlers.Load())[method].show() }

// isQuick reports whether the next call of method may run on the read loop.
func (s *service) isQuick(method string) bool {
	return (*s.handlers.Load())[method].debt.Load() <= 0
}

func echo(_ context.Context, req []byte) ([]byte, error) { return req, nil }

func echoBuffers(_ context.Context, req *Request) (Response, error) {
	body := scatter(make([]byte, req.Size))
	return Response{Header: req.Header, Body: body}, req.Pull(0, body...)
}

// scatter cuts b into empty, tiny, READ-sized and large buffers.
func scatter(b []byte) (list [][]byte) {
	for _, n := range []int{0, 1, 100, 0, 16*kib - 1, 16 * kib, 3, 70 * kib} {
		n = min(n, len(b))
		list, b = append(list, b[:n:n]), b[n:]
	}
	return append(list, b, nil)
}

// A gate is a handler that waits until it is opened or its context ends.
type gate struct {
	entered chan context.Context
	open    func()
}

func (s *service) gate(method string) *gate {
	opened := make(chan struct{})
	g := &gate{make(chan context.Context, 2000), sync.OnceFunc(func() { close(opened) })}
	s.HandleFunc(method, func(ctx context.Context, req []byte) ([]byte, error) {
		g.entered <- ctx
		select {
		case <-opened:
			return req, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	})
	s.markKnown(method)
	return g
}

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

// readConfig turns READ on for the current fabric.
func readConfig() Config { return Config{TrustPeers: !testenv.ConfinesKeys()} }

// pattern has a prime length, so that bytes in the wrong place show.
var pattern = func() []byte {
	b := make([]byte, 65521)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// fillPattern writes an endless text into the buffers, from its byte number at on.
func fillPattern(at int64, buffers ...[]byte) {
	for _, b := range buffers {
		for len(b) > 0 {
			n := copy(b, pattern[at%int64(len(pattern)):])
			b, at = b[n:], at+int64(n)
		}
	}
}

// holdsPattern reports whether the buffers are as fillPattern leaves them.
func holdsPattern(at int64, buffers ...[]byte) bool {
	for _, b := range buffers {
		for len(b) > 0 {
			want := pattern[at%int64(len(pattern)):]
			n := min(len(b), len(want))
			if !bytes.Equal(b[:n], want[:n]) {
				return false
			}
			b, at = b[n:], at+int64(n)
		}
	}
	return true
}

func patterned(at int64, size int) []byte {
	b := make([]byte, size)
	fillPattern(at, b)
	return b
}

func mustEcho(t testing.TB, c *Client, size int) {
	t.Helper()
	reply, err := c.Call(patient(t), "echo", patterned(7, size))
	if err != nil || len(reply) != size || !holdsPattern(7, reply) {
		t.Fatalf("an echo of %d bytes gave %d other bytes, and %v", size, len(reply), err)
	}
}

func patient(t testing.TB) context.Context { return within(t, testenv.Patience) }

func within(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

func start(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func await[T any](t testing.TB, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(testenv.Patience):
		t.Fatal("timed out")
	}
	return v
}

// until waits for a state that another goroutine is bound to reach.
func until(t testing.TB, what string, reached func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !reached() {
			return errors.New("timed out waiting until " + what)
		}
		return nil
	})
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var errChanged = errors.New("the reply differs from the request")

// roundTrip calls a method that answers with its request.
func roundTrip(ctx context.Context, c *Client, method string, req []byte) error {
	reply, err := c.Call(ctx, method, req)
	if err == nil && !bytes.Equal(reply, req) {
		return errChanged
	}
	return err
}

func roundTripBuffers(ctx context.Context, c *Client, method string, req []byte) error {
	into := make([]byte, len(req)+1)
	reply, err := c.CallBuffers(ctx, method, Message{Body: scatter(req)}, slices.Concat([][]byte{into[:1]}, scatter(into[1:])))
	if err == nil && (!bytes.Equal(into[:reply.Size], req) || into[len(req)] != 0) {
		return errChanged
	}
	return err
}

func startCall(ctx context.Context, c *Client, method string, req []byte) <-chan error {
	return start(func() error { return roundTrip(ctx, c, method, req) })
}

// Whether an error should match ErrNotSent.
const sent, notSent = false, true

func wantError(t testing.TB, err error, code Code, unsent bool, text string) {
	t.Helper()
	e, ok := errors.AsType[*Error](err)
	if !ok || e.Code != code || errors.Is(err, ErrNotSent) != unsent || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v; want %v with %q, and ErrNotSent %v", err, code, text, unsent)
	}
}
