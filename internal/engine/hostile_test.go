package engine_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A rawPeer dials with bare verbs, and speaks the protocol from docs/protocol.md alone.
type rawPeer struct {
	t       testing.TB
	ep      verbs.Endpoint
	qp      verbs.QP
	region  *verbs.Region
	events  chan verbs.Event
	outcome verbs.Event
	// posted counts its receives and sent its frames. granted and limit are what it last heard.
	posted, sent, granted uint16
	limit                 uint32
	filled                int
}

const (
	rawDepth, rawSize            = 16, 72 << 10
	ping, fin, closing, closeAck = 0x04, 0x10, 0x20, 0x80
)

func (*rawPeer) Completions()           {}
func (p *rawPeer) Event(ev verbs.Event) { p.events <- ev }

func rawHello() []byte {
	return []byte("SLCE\x1c\x01\x01\x00" + "\x00\x00\x00\x00" + "\x10\x01\x00\x00" + "\x00\x10\x00\x00" + "\x00\x10\x00\x00" + "\x00\x00\x10\x00")
}

func dialRaw(t testing.TB, l net.Listener, hello []byte) *rawPeer {
	p := &rawPeer{t: t, events: make(chan verbs.Event, 16)}
	var err error
	p.ep, err = testenv.Current().Provider(t).Resolve(t.Context(), netip.AddrPort{}, netip.MustParseAddrPort(l.Addr().String()))
	check(t, err)
	p.region, err = p.ep.Device().Register(make([]byte, (rawDepth+1)*rawSize), verbs.LocalWrite)
	check(t, err)
	t.Cleanup(func() {
		p.ep.Disconnect()
		check(t, errors.Join(p.ep.Destroy(), p.ep.Device().Deregister(p.region)))
	})
	_, err = p.ep.CreateCQ(2 * rawDepth)
	check(t, err)
	p.qp, _, err = p.ep.CreateQP(verbs.Caps{SendDepth: 1, RecvDepth: rawDepth}, p)
	check(t, err)
	for range rawDepth {
		check(t, p.postReceive())
	}
	check(t, p.ep.Connect(verbs.ConnParams{Private: hello, ReadDepth: 1}))
	if p.outcome = <-p.events; p.outcome.Kind == verbs.Established {
		p.granted, p.limit = uint16(p.outcome.Private[12]), binary.LittleEndian.Uint32(p.outcome.Private[24:])
	}
	return p
}

func (p *rawPeer) slot(n int) []byte { return p.region.Mem[n*rawSize:][:rawSize] }

func (p *rawPeer) postReceive() error {
	p.posted++
	return p.qp.Post([]verbs.RecvWR{{ID: 1, Buf: p.slot(int(p.posted-1) % rawDepth), Region: p.region}}, nil)
}

// pollUntil takes in frames meanwhile, and reports false once the connection has ended.
func (p *rawPeer) pollUntil(done func(sent bool) bool) bool {
	var out [rawDepth]verbs.Completion
	for deadline, sent := time.Now().Add(testenv.Patience), false; !done(sent); p.pause() {
		n, _, err := p.qp.Poll(out[:])
		for _, c := range out[:n] {
			switch frame := c.View; {
			case c.Status != verbs.Success:
				return false
			case c.ID == 1:
				if frame == nil {
					frame = p.slot(p.filled % rawDepth)
				}
				p.granted, p.limit = binary.LittleEndian.Uint16(frame[2:]), binary.LittleEndian.Uint32(frame[4:])
				p.filled++
				err = errors.Join(err, p.postReceive())
			default:
				sent = true
			}
		}
		if err != nil || len(p.events) > 0 {
			return false
		}
		if time.Now().After(deadline) {
			p.t.Fatal("the peer neither answers nor hangs up")
		}
	}
	return true
}

// pause lets the other end run. On one processor that takes a real wait: a loop of
// Gosched keeps Go from polling for its events, and a flood would be a trickle.
func (p *rawPeer) pause() {
	if runtime.GOMAXPROCS(0) > 1 {
		runtime.Gosched()
	} else {
		time.Sleep(time.Microsecond)
	}
}

func (p *rawPeer) frame(flags uint16, payload []byte) []byte {
	b := binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(nil, flags), p.posted)
	return append(binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint32(b, 1<<20), 0), payload...)
}

// force sends a message, with or without a credit.
func (p *rawPeer) force(message []byte) bool {
	p.sent++
	wr := verbs.SendWR{Op: verbs.OpSend, Signal: true, Buf: append(p.slot(rawDepth)[:0], message...), Region: p.region}
	return p.qp.Post(nil, []verbs.SendWR{wr}) == nil && p.pollUntil(func(sent bool) bool { return sent })
}

func (p *rawPeer) send(flags uint16, payload []byte) bool {
	return p.pollUntil(func(bool) bool { return p.granted != p.sent }) && p.force(p.frame(flags, payload))
}

// bystander returns a check that an honest connection of l still works.
func bystander(t *testing.T, l net.Listener) (stillWorks func()) {
	near, err := conn.Dial(testenv.Current().Network, l.Addr().String())
	check(t, err)
	t.Cleanup(func() { _ = near.Close() })
	far := accept(t, l)
	return func() {
		_, writeErr := near.Write([]byte("unharmed"))
		_, readErr := io.ReadFull(far, make([]byte, 8))
		check(t, errors.Join(writeErr, readErr))
	}
}

func TestHostilePeerLosesOnlyItsConnection(t *testing.T) {
	const window = 8 << 10
	edited := func(offset int, value ...byte) func(*rawPeer) {
		return func(p *rawPeer) {
			b := p.frame(0, nil)
			copy(b[offset:], value)
			p.force(b)
		}
	}
	repeat := func(f func(*rawPeer) bool) func(*rawPeer) {
		return func(p *rawPeer) {
			for range 1 << 20 {
				if !f(p) {
					return
				}
			}
		}
	}
	misdeeds := []struct {
		name, cause string
		do          func(*rawPeer)
	}{
		{"overspends the window", "window", repeat(func(p *rawPeer) bool { return p.send(0, make([]byte, 1000)) })},
		// Whether the device or the library notices first is a race.
		{"overspends credits", "", repeat(func(p *rawPeer) bool {
			p.posted = rawDepth // so that no credit can come back
			b := p.frame(0, nil)
			return p.force(b)
		})},
		{"sends more than a receive holds", "", func(p *rawPeer) { p.force(p.frame(0, make([]byte, 70<<10))) }},
		{"sends half a header", "shorter than a header", func(p *rawPeer) { p.force([]byte("short")) }},
		{"grants credits that it lacks", "beyond its depth", edited(2, 200)},
		{"takes back its window", "took back its window", edited(4, 0, 0, 0, 0)},
		{"acknowledges no close", "close that was not sent", edited(0, closeAck)},
		{"writes after its end", "after the end", func(p *rawPeer) { _ = p.send(fin, nil) && p.send(0, []byte("more")) }},
		{"floods pings", "floods", repeat(func(p *rawPeer) bool { return p.send(ping, nil) })},
	}
	l := listen(t, conn.ListenConfig{Config: conn.Config{WindowSize: window}})
	stillWorks := bystander(t, l)
	for _, m := range misdeeds {
		if testenv.InVM() && (m.cause == "floods" || m.name == "overspends credits") {
			continue // the guest is too slow for either
		}
		t.Run(m.name, func(t *testing.T) {
			p := dialRaw(t, l, rawHello())
			c := accept(t, l)
			p.greet()
			m.do(p)
			p.pollUntil(func(bool) bool { return false }) // which fails the test unless the connection ends
			p.ep.Disconnect()
			// A stream that has ended in order stays so, and Write has the cause.
			var err error
			for err == nil {
				_, err = c.Write([]byte{0})
			}
			if !errors.Is(err, syscall.ECONNRESET) || !strings.Contains(err.Error(), m.cause) {
				t.Errorf("got %v, want %q in it", err, m.cause)
			}
			if got, _ := io.ReadAll(c); len(got) > window {
				t.Errorf("%d bytes were kept", len(got))
			}
			if left := engine.Of(c.(*conn.Conn)).Unread(); left != 0 {
				t.Errorf("%d bytes are counted that cannot be read", left)
			}
		})
		stillWorks()
	}
}

// greet sends the first frame. Soft-iWARP may not see it until another follows.
func (p *rawPeer) greet() { p.send(0, nil) }

func TestPeerThatNeverReadsHoldsOnlyItsWriter(t *testing.T) {
	l := listen(t, conn.ListenConfig{Config: conn.Config{CloseTimeout: 50 * time.Millisecond}})
	stillWorks := bystander(t, l)
	p := dialRaw(t, l, rawHello())
	c := accept(t, l)
	p.greet()
	check(t, c.SetDeadline(time.Now().Add(100*time.Millisecond)))
	if n, err := c.Write(make([]byte, 2<<20)); n > rawDepth*4<<10 || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("wrote %d bytes: %v", n, err)
	}
	stillWorks()
	check(t, c.Close())
}

// Each connection alone may be 4 MiB ahead. Were all promised that from the start,
// nothing could stop them from filling it later.
func TestFloodOfConnectsIsBounded(t *testing.T) {
	const backlog = 8
	l := listen(t, conn.ListenConfig{Backlog: backlog})
	stillWorks := bystander(t, l)
	admitted := 0
	for range 3 * backlog {
		if p := dialRaw(t, l, rawHello()); p.outcome.Kind == verbs.Established {
			if admitted++; p.limit > 128<<10 {
				t.Errorf("a peer that has sent nothing is promised %d bytes", p.limit)
			}
		}
	}
	if stillWorks(); admitted != backlog {
		t.Errorf("%d connections were admitted", admitted)
	}
}

func TestPeerOfALaterVersion(t *testing.T) {
	l := listen(t, conn.ListenConfig{})
	hello := append(rawHello(), "added fields"...)
	hello[4], hello[6] = byte(len(hello)), 9
	copy(hello[8:], "\xff\xff\xff\xff")
	p := dialRaw(t, l, hello)
	if answer := p.outcome.Private; p.outcome.Kind != verbs.Established || string(answer[5:8]) != "\x01\x01\x00" || answer[8]&^1 != 0 {
		t.Fatalf("the answer is %+v", p.outcome)
	}
	c := accept(t, l)
	p.greet()
	p.send(0xff00, []byte("unknown flags"))
	p.send(fin, nil)
	if got, err := io.ReadAll(c); err != nil || string(got) != "unknown flags" {
		t.Errorf("got %q, %v", got, err)
	}

	hello[5] = 2 // it no longer speaks version 1
	if p := dialRaw(t, l, hello); p.outcome.Kind != verbs.Rejected || string(p.outcome.Private[5:8]) != "\x01\x01\x02" {
		t.Errorf("the answer is %+v", p.outcome)
	}
}

// FuzzFrames takes messages, each after a byte with its length. Their credits and
// window are added to honest ones, so that most inputs get past the first frame.
func FuzzFrames(f *testing.F) {
	header := func(flags byte) string { return string([]byte{flags}) + strings.Repeat("\x00", 15) }
	f.Add([]byte("\x14" + header(0) + "data" + "\x10" + header(ping) + "\x10" + header(fin|closing)))
	f.Add([]byte("\x11" + header(1) + "x" + "\x10\x02\x00\x00\x00\x00\x00\x00\x00\xff\xff\xff\xff\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, input []byte) {
		l := listen(t, conn.ListenConfig{Config: conn.Config{WindowSize: 1 << 10}})
		p := dialRaw(t, l, rawHello())
		c := accept(t, l)
		p.greet()
		var echoed bytes.Buffer
		ended := make(chan error)
		go func() {
			_, err := io.Copy(io.MultiWriter(&echoed, c), c)
			ended <- err
		}()
		var payloads []byte
		for alive := true; alive && len(input) > 1; {
			message := bytes.Clone(input[1:min(len(input), 1+max(1, int(input[0])))])
			input = input[1+len(message):]
			for i, b := range p.frame(0, nil)[:min(16, len(message))] {
				message[i] += b
			}
			payloads = append(payloads, message[min(16, len(message)):]...)
			alive = p.force(message)
		}
		p.ep.Disconnect()
		if err := <-ended; errors.Is(err, os.ErrDeadlineExceeded) || !bytes.HasPrefix(payloads, echoed.Bytes()) {
			t.Errorf("read %q of %q: %v", echoed.Bytes(), payloads, err)
		}
	})
}
