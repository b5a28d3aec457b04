package compat

// This file is also compiled in the release's tree, with no other beside it.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

// A peer is started as: BINARY -peer dial|listen ROLE FABRIC ADDRESS. A listener
// prints its address, and its input ends once the dialer has exited.
const peerFlag = "-peer"

// peerTimeout ends a peer that hangs, with the stacks of its goroutines.
const peerTimeout = 2 * time.Minute

func TestMain(m *testing.M) {
	if len(os.Args) != 6 || os.Args[1] != peerFlag {
		m.Run()
		return
	}
	debug.SetTraceback("all")
	time.AfterFunc(peerTimeout, func() { panic("the peer timed out") })
	r := roles[os.Args[3]]
	play := map[string]func(peer) error{"dial": r.dial, "listen": r.listen}[os.Args[2]]
	if play == nil {
		log.Fatalf("this build has no role %q that can %s", os.Args[3], os.Args[2])
	}
	if err := play(peer{fabric: os.Args[4], address: os.Args[5]}); err != nil {
		log.Fatal(err)
	}
}

// A role is what one end does and checks. It has a function for each side of the
// handshake that it can take.
type role struct {
	dial, listen func(peer) error
	currentOnly  bool // the release cannot play it
}

// onTCP plays r on the network "tcp", where it must get the fabric's transport all the same.
func (r role) onTCP() role {
	wrap := func(play func(peer) error) func(peer) error {
		return func(p peer) error {
			p.chooses = true
			// iWARP shares TCP's ports, so the two exclude each other.
			transports := map[string]string{"rxe": "rdma,tcp", "siw": "rdma"}[p.fabric]
			host, _, _ := net.SplitHostPort(p.address)
			return errors.Join(os.Setenv("SLUICE_TRANSPORTS", transports), os.Setenv("SLUICE_RDMA_NETS", host), play(p))
		}
	}
	r.dial, r.listen = wrap(r.dial), wrap(r.listen)
	return r
}

var roles = map[string]role{
	"small writes": streamRole(conn.Config{}, duplex(256<<10, 200)),
	"bulk":         streamRole(conn.Config{}, duplex(10<<20, 1<<20)), // the window is 4 MiB
	"tight limits": streamRole(conn.Config{WindowSize: 1 << 10, RecvDepth: 3, SendDepth: 1}, duplex(256<<10, 200)),

	"half-close":         streamRole(conn.Config{}, halfClose),
	"answer after EOF":   streamRole(conn.Config{}, answerAfterEOF),
	"write and close":    streamRole(conn.Config{}, func(c *conn.Conn) error { return send(c, closeSize, 1<<20) }),
	"read to EOF":        streamRole(conn.Config{}, func(c *conn.Conn) error { return receiveToEOF(c, closeSize) }),
	"leave bytes unread": streamRole(conn.Config{}, leaveUnread),
	"expect reset":       streamRole(conn.Config{}, expectReset),
	"idle, watching":     streamRole(conn.Config{LivenessTimeout: shortLiveness()}, idle),
	"idle, not watching": streamRole(conn.Config{LivenessTimeout: -1}, idle),

	"on tcp":               streamRole(conn.Config{}, duplex(256<<10, 20<<10)).onTCP(),
	"frozen reader":        streamRole(conn.Config{}, readAfterFreeze),
	"frozen reader on tcp": streamRole(conn.Config{}, readAfterFreeze).onTCP(),

	"stream, refused": {dial: dialRefused, listen: listenAndRefuse},

	"plain calls":      {dial: clientRole(rpc.ClientConfig{}, plainCall)},
	"buffer calls":     {dial: clientRole(rpc.ClientConfig{}, bufferCall)},
	"checksummed zstd": {dial: clientRole(rpc.ClientConfig{Config: rpc.Config{Checksum: true}, Compression: rpc.Zstd}, bufferCall)},
	"refused call":     {dial: callInVain},
	"plain handler":    {listen: serverRole(func(s *rpc.Server) { s.HandleFunc(method, plainHandler) })},
	"buffer handler":   {listen: serverRole(func(s *rpc.Server) { s.HandleBuffers(method, bufferHandler) })},
}

// A peer says where a role is played.
type peer struct {
	fabric  string // shm, rxe or siw
	address string
	chooses bool // the network is "tcp"
}

func (p peer) network() string {
	if p.chooses {
		return "tcp"
	}
	if p.fabric == "shm" {
		return "shm"
	}
	return "rdma"
}

// announce tells the test where to send the dialer.
func (peer) announce(addr net.Addr) { fmt.Println(addr) }

// awaitDialerExit is for a listener.
func (peer) awaitDialerExit() { _, _ = io.Copy(io.Discard, os.Stdin) }

// checked passes on a new connection, if it is on the fabric's transport.
func (p peer) checked(c net.Conn, err error) (*conn.Conn, error) {
	if err != nil {
		return nil, err
	}
	want := conn.RDMA
	if p.fabric == "shm" {
		want = conn.SHM
	}
	sc := c.(*conn.Conn)
	if sc.Transport() != want {
		return nil, fmt.Errorf("the transport is %v, want %v", sc.Transport(), want)
	}
	return sc, nil
}

func (p peer) dial(cfg conn.Config) (*conn.Conn, error) {
	return p.checked((&conn.Dialer{Config: cfg, FallbackDelay: peerTimeout}).Dial(p.network(), p.address))
}

func (p peer) listen(cfg conn.Config) (net.Listener, error) {
	l, err := (&conn.ListenConfig{Config: cfg}).Listen(context.Background(), p.network(), p.address)
	if err != nil {
		return nil, err
	}
	p.announce(l.Addr())
	return checkedListener{l, p}, nil
}

type checkedListener struct {
	net.Listener
	peer peer
}

func (l checkedListener) Accept() (net.Conn, error) {
	c, err := l.peer.checked(l.Listener.Accept())
	if err != nil {
		return nil, err
	}
	return c, nil
}

// streamRole runs use on one connection, and closes it. The process exits right
// after, so Close must have seen the last bytes out.
func streamRole(cfg conn.Config, use func(*conn.Conn) error) role {
	return role{
		dial: func(p peer) error {
			c, err := p.dial(cfg)
			if err != nil {
				return err
			}
			return errors.Join(use(c), c.Close())
		},
		listen: func(p peer) error {
			l, err := p.listen(cfg)
			if err != nil {
				return err
			}
			defer l.Close()
			c, err := l.Accept()
			if err != nil {
				return err
			}
			return errors.Join(use(c.(*conn.Conn)), c.Close())
		},
	}
}

// pattern returns bytes that both ends can make, and that do not repeat.
func pattern(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8), byte(size >> 16)}).Read(b) // it cannot fail
	return b
}

func checkSum(got, want []byte) error {
	gotSum, wantSum := crc32.ChecksumIEEE(got), crc32.ChecksumIEEE(want)
	if len(got) != len(want) || gotSum != wantSum {
		return fmt.Errorf("got %d bytes with CRC %08x, want %d with %08x", len(got), gotSum, len(want), wantSum)
	}
	return nil
}

// send writes a pattern in pieces of 1 to maxWrite bytes.
func send(c net.Conn, size, maxWrite int) error {
	sizes := rand.New(rand.NewPCG(1, 2))
	rest := pattern(size)
	for len(rest) > 0 {
		n, err := c.Write(rest[:min(len(rest), 1+sizes.IntN(maxWrite))])
		if err != nil {
			return err
		}
		rest = rest[n:]
	}
	return nil
}

func receive(c net.Conn, size int) error {
	got := make([]byte, size)
	if n, err := io.ReadFull(c, got); err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", n, size, err)
	}
	return checkSum(got, pattern(size))
}

func receiveToEOF(c net.Conn, size int) error {
	if err := receive(c, size); err != nil {
		return err
	}
	n, err := c.Read(make([]byte, 1))
	if n != 0 || err != io.EOF {
		return fmt.Errorf("after the last byte, Read returned %d and %v; want io.EOF", n, err) //nolint:errorlint // it may be nil
	}
	return nil
}

// duplex sends and receives at once.
func duplex(size, maxWrite int) func(*conn.Conn) error {
	return func(c *conn.Conn) error {
		sent := make(chan error, 1)
		go func() { sent <- send(c, size, maxWrite) }()
		if err := receive(c, size); err != nil {
			return err
		}
		return <-sent
	}
}

const (
	requestSize = 100_001
	closeSize   = 1<<20 + 3
)

func halfClose(c *conn.Conn) error {
	if err := errors.Join(send(c, requestSize, 64<<10), c.CloseWrite()); err != nil {
		return err
	}
	return receiveToEOF(c, closeSize)
}

func answerAfterEOF(c *conn.Conn) error {
	if err := receiveToEOF(c, requestSize); err != nil {
		return err
	}
	return send(c, closeSize, 64<<10)
}

// frozenSize is more than a connection takes while its peer is frozen.
const frozenSize = 5 << 20

// readAfterFreeze sends its process id, for the peer to stop it by. That peer leaves the
// number of bytes that it wrote in a file, since the connection takes no more.
func readAfterFreeze(c *conn.Conn) error {
	if _, err := fmt.Fprintln(c, os.Getpid()); err != nil {
		return err
	}
	got, err := io.ReadAll(c)
	if err != nil {
		return fmt.Errorf("after %d bytes: %w", len(got), err)
	}
	count, err := os.ReadFile(os.Getenv(noteVariable))
	size, _ := strconv.Atoi(string(count))
	return errors.Join(err, checkSum(got, pattern(frozenSize)[:size]))
}

// noteVariable names a file that the two ends of a case share.
const noteVariable = "COMPAT_NOTE"

// leaveUnread takes one byte of a small write, which arrives whole.
func leaveUnread(c *conn.Conn) error {
	_, err := io.ReadFull(c, make([]byte, 1))
	return err
}

func expectReset(c *conn.Conn) error {
	if _, err := c.Write(pattern(32)); err != nil {
		return err
	}
	_, err := c.Read(make([]byte, 1))
	if !errors.Is(err, syscall.ECONNRESET) {
		return fmt.Errorf("got %v from Read, want ECONNRESET", err) //nolint:errorlint // it may be nil
	}
	return nil
}

// shortLiveness leaves room for the pauses of a busy machine, or an emulated one.
func shortLiveness() time.Duration {
	if os.Getenv("VM_FABRIC") != "" {
		return 2 * time.Second
	}
	return time.Second
}

// idle makes no call for two timeouts, so only the libraries keep the connection alive.
func idle(c *conn.Conn) error {
	exchange := duplex(64, 64)
	if err := exchange(c); err != nil {
		return err
	}
	time.Sleep(2 * shortLiveness())
	return exchange(c)
}

// dialRefused meets a message peer, which the release takes for a later version.
func dialRefused(p peer) error {
	_, err := p.dial(conn.Config{})
	return checkRefused(err, "versions 129 to 129")
}

func listenAndRefuse(p peer) error {
	l, err := p.listen(conn.Config{})
	if err != nil {
		return err
	}
	return checkNoneAccepted(p, l, func() error {
		_, err := l.Accept()
		return err
	})
}

func checkRefused(err error, words string) error {
	if !errors.Is(err, syscall.ECONNREFUSED) || !strings.Contains(err.Error(), words) {
		return fmt.Errorf("got %v from Dial, want ECONNREFUSED and %q", err, words) //nolint:errorlint // it may be nil
	}
	return nil
}

// checkNoneAccepted closes l once the dialer has exited. Nothing else may end accept.
func checkNoneAccepted(p peer, l io.Closer, accept func() error) error {
	go func() {
		p.awaitDialerExit()
		l.Close()
	}()
	if err := accept(); !errors.Is(err, net.ErrClosed) {
		return fmt.Errorf("got %v from Accept, want net.ErrClosed", err) //nolint:errorlint // it may be nil
	}
	return nil
}

const method = "invert"

// Of the bodies that go each way, the last two are above the default ReadThreshold.
var bodySizes = []int{0, 64, 100 << 10, 512 << 10, 3<<20 + 1}

const bytesByRead = 512<<10 + 3<<20 + 1

// rpcConfig trusts peers on iWARP, which has no READ otherwise.
func (p peer) rpcConfig(cfg rpc.Config) rpc.Config {
	cfg.TrustPeers = p.fabric == "siw"
	return cfg
}

// checkRead makes sure that this end pulled the large bodies.
func checkRead(s rpc.Stats) error {
	if s.ReadOff != "" || s.Calls != uint64(len(bodySizes)) || s.ReceivedByRead != bytesByRead {
		return fmt.Errorf("want %d calls, and %d bytes received by READ; got %+v", len(bodySizes), bytesByRead, s)
	}
	return nil
}

// invert makes the reply differ from the request.
func invert(b []byte) []byte {
	for i := range b {
		b[i] ^= 0xff
	}
	return b
}

func clientRole(cfg rpc.ClientConfig, call func(*rpc.Client, []byte) ([]byte, error)) func(peer) error {
	return func(p peer) error {
		c, err := p.dial(conn.Config{})
		if err != nil {
			return err
		}
		cfg.Config = p.rpcConfig(cfg.Config)
		client := rpc.NewClient(c, &cfg)
		defer client.Close()
		for _, size := range bodySizes {
			reply, err := call(client, pattern(size))
			if err == nil {
				err = checkSum(reply, invert(pattern(size)))
			}
			if err != nil {
				return fmt.Errorf("a call with %d bytes: %w", size, err)
			}
		}
		return checkRead(client.Stats())
	}
}

// callInVain meets a server that refuses the connection, which the release takes for a shutdown.
func callInVain(p peer) error {
	c, err := p.dial(conn.Config{})
	if err != nil {
		return err
	}
	client := rpc.NewClient(c, nil)
	defer client.Close()
	_, err = plainCall(client, nil)
	if code := rpc.CodeOf(err); code != rpc.Unavailable {
		return fmt.Errorf("got %v from Call, want Unavailable", code)
	}
	return nil
}

func plainCall(c *rpc.Client, body []byte) ([]byte, error) {
	return c.Call(context.Background(), method, body)
}

// bufferCall sends from the heap and receives into the pool, each in two buffers.
func bufferCall(c *rpc.Client, body []byte) ([]byte, error) {
	buf, err := mempool.Get(max(1, len(body)))
	if err != nil {
		return nil, err
	}
	into, half := buf.Bytes()[:len(body)], len(body)/2
	req := rpc.Message{Body: [][]byte{body[:half], body[half:]}}
	reply, err := c.CallBuffers(context.Background(), method, req, [][]byte{into[:half], into[half:]})
	got := bytes.Clone(into[:min(reply.Size, int64(len(into)))])
	return got, errors.Join(err, buf.Release())
}

func serverRole(register func(*rpc.Server)) func(peer) error {
	return func(p peer) error {
		l, err := p.listen(conn.Config{})
		if err != nil {
			return err
		}
		s := rpc.NewServer(&rpc.ServerConfig{Config: p.rpcConfig(rpc.Config{})})
		register(s)
		go func() {
			err := s.Serve(l)
			if !errors.Is(err, rpc.ErrServerClosed) {
				log.Fatal("Serve: ", err)
			}
		}()
		p.awaitDialerExit()
		return errors.Join(s.Shutdown(context.Background()), checkRead(s.Stats()))
	}
}

func plainHandler(_ context.Context, req []byte) ([]byte, error) { return invert(req), nil }

func bufferHandler(_ context.Context, req *rpc.Request) (rpc.Response, error) {
	buf, err := mempool.Get(max(1, int(req.Size)))
	if err != nil {
		return rpc.Response{}, err
	}
	body := buf.Bytes()[:req.Size]
	err = req.Pull(0, body)
	return rpc.Response{Body: [][]byte{invert(body)}, Release: func() { _ = buf.Release() }}, err
}
