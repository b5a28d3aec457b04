package message

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	if err != nil {
		panic(err)
	}
	return b
}

var testHello = Hello{MaxSize: 5, Window: 32}

// A rawPeer is the other end of a Conn, whose frames the test writes and reads by itself.
type rawPeer struct {
	net.Conn
	t *testing.T
}

func rawPair(t *testing.T) (*Conn, rawPeer) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer l.Close()
	own, err := (&conn.Dialer{Config: conn.Config{Transports: []conn.Transport{conn.TCP}}}).Dial("tcp", l.Addr().String())
	check(t, err)
	peer, err := l.Accept()
	check(t, err)
	check(t, peer.SetDeadline(time.Now().Add(testenv.Patience)))
	c := New(own, stream.Of(own.(*conn.Conn)), Config{Own: testHello, Peer: testHello, CloseTimeout: testenv.Patience})
	t.Cleanup(func() {
		c.Close()
		peer.Close()
	})
	return c, rawPeer{peer, t}
}

func (p rawPeer) say(frames string) {
	p.t.Helper()
	_, err := p.Write(unhex(frames))
	check(p.t, err)
}

func (p rawPeer) hear(frames string) {
	p.t.Helper()
	want := unhex(frames)
	got := make([]byte, len(want))
	if n, err := io.ReadFull(p, got); err != nil || !bytes.Equal(got, want) {
		p.t.Fatalf("got %x and %v, want %x", got[:n], err, want)
	}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

func spawn(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func transfer(ctx context.Context, c *Conn, writes bool, ranges ...Range) <-chan error {
	b := NewBatch()
	for _, r := range ranges {
		b.Add(r)
	}
	return spawn(func() error { return c.Transfer(ctx, writes, b) })
}

// receiveAll returns the messages up to the first error.
func receiveAll(ctx context.Context, c *Conn) (messages []string, err error) {
	for err == nil {
		_, err = c.Receive(ctx, 3, func(_ int, m Buffer) {
			messages = append(messages, string(m.Bytes()))
			m.Release()
		})
	}
	return messages, err
}

func TestGoldenMessages(t *testing.T) {
	c, peer := rawPair(t)
	ctx, hello := patient(t), []byte("hello")
	sent := spawn(func() error {
		_, err := c.Send(ctx, [][]byte{nil, hello, hello, hello, hello})
		return err
	})
	peer.hear("00000000" + strings.Repeat("05000000 68656c6c6f", 3) + "01000020 01")
	peer.say("09000020 02 2800000000000000")
	peer.hear("05000000 68656c6c6f")
	check(t, <-sent)

	peer.say(strings.Repeat("05000000 68656c6c6f", 3) + "01000020 01")
	_, err := c.Receive(ctx, 1, func(int, Buffer) {})
	check(t, err)
	peer.hear("09000020 02 2900000000000000")
}

// Ranges of two bytes in window 1, and the frames of a request for one.
const (
	at1, at3    = "0100000000000000 0100000000000000 02000000", "0100000000000000 0300000000000000 02000000"
	readAt1     = "19000020 06 01000000" + at1
	writeAt1    = "19000020 07 01000000" + at1
	done1       = "06000020 08 01000000"
	keysOfOne   = "19000020 03 0100000000000000 07000000 0010dec0007f0000 ddccbbaa"
	revokeOfOne = "09000020 04 0100000000000000"
)

func TestGoldenRequests(t *testing.T) {
	c, peer := rawPair(t)
	ctx, b := patient(t), make([]byte, 4)
	done := transfer(ctx, c, false, Range{b[:2], 1, 1}, Range{b[2:], 1, 3})
	peer.hear("2d000020 06 01000000" + at1 + at3)
	peer.say("01000040 01000000 61   03000040 01000000 626364" + done1 + "00")
	if err := <-done; err != nil || string(b) != "abcd" {
		t.Fatalf("read %q: %v", b, err)
	}
	for status, want := range statusErrors {
		tag := hex.EncodeToString(le.AppendUint32(nil, uint32(2+status)))
		done = transfer(ctx, c, true, Range{b[:2], 1, 1})
		peer.hear("19000020 07" + tag + at1 + "02000060" + tag + "6162")
		peer.say("06000020 08" + tag + hex.EncodeToString([]byte{byte(status)}))
		if err := <-done; !errors.Is(err, want) {
			t.Fatalf("status %d gave %v, want %v", status, err, want)
		}
	}
	peer.say(keysOfOne + revokeOfOne) // while the program makes no call
	peer.hear("09000020 05 0100000000000000")
}

func TestGoldenAnswers(t *testing.T) {
	c, peer := rawPair(t)
	mem := []byte("abcde")
	w, err := c.Expose(patient(t), mem, true)
	check(t, err)
	_, err = c.Expose(patient(t), mem, false)
	check(t, err)
	for _, exchange := range [][2]string{
		{readAt1, "02000040 01000000 6263" + done1 + "00"},
		{writeAt1 + "02000060 01000000 5859", done1 + "00"},
		{writeAt1 + "05000020 09 01000000", done1 + "00"},
		{"05000020 0a 07000000" + readAt1, "02000040 01000000 5859" + done1 + "00"},
		// One range is beyond the end, far beyond it, or in a read-only window. The good one is not served.
		{"2d000020 07 01000000" + at1 + "0100000000000000 0400000000000000 02000000  04000060 01000000 21212121", done1 + "02"},
		{"2d000020 06 01000000" + at1 + "0100000000000000 ffffffffffffffff 02000000", done1 + "02"},
		{"2d000020 07 01000000" + at1 + "0200000000000000 0000000000000000 02000000  04000060 01000000 21212121", done1 + "02"},
	} {
		peer.say(exchange[0])
		peer.hear(exchange[1])
	}

	// The window closes between a request and its bytes.
	peer.say(writeAt1 + "02000060 01000000")
	testenv.Eventually(t, func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.in.target == nil {
			return errors.New("the write has not begun")
		}
		return nil
	})
	check(t, w.Close())
	peer.say("2121" + readAt1)
	peer.hear(done1 + "01" + done1 + "01")
	if string(mem) != "aXYde" {
		t.Errorf("the window has %q", mem)
	}
}

var streams = []struct {
	name, frames string
	want         []string
	broken       bool
}{
	{name: "nothing"},
	{name: "empty messages", frames: "00000000 00000000", want: []string{"", ""}},
	{name: "up to the limit", frames: "01000000 61 00000000 05000000 68656c6c6f", want: []string{"a", "", "hello"}},
	{name: "a message within a write", frames: writeAt1 + "01000060 01000000 58 01000000 61 01000060 01000000 59", want: []string{"a"}},
	{name: "half a control frame", frames: "01000000 61 09000020 02", want: []string{"a"}},
	{name: "half a write", frames: writeAt1 + "02000060 0100"},

	{name: "half a prefix", frames: "01000000 61 0100", want: []string{"a"}, broken: true},
	{name: "only a prefix", frames: "01000000", broken: true},
	{name: "half a body", frames: "02000000 61", broken: true},
	{name: "over the limit", frames: "01000000 61 06000000", want: []string{"a"}, broken: true},
	{name: "whole and over the limit", frames: "01000000 61 06000000 68656c6c6f21", want: []string{"a"}, broken: true},
	{name: "beyond the window", frames: strings.Repeat("00000000", 9), want: make([]string, 8), broken: true},
	{name: "an unknown kind", frames: "ffffffff", broken: true},
	{name: "an empty control frame", frames: "00000020", broken: true},
	{name: "a huge control frame", frames: "00000021", broken: true},
	{name: "an unknown control frame", frames: "01000020 7f", broken: true},
	{name: "a short control frame", frames: "02000020 02 00", broken: true},
	{name: "no keys", frames: "0d000020 03 0100000000000000 07000000", broken: true},
	{name: "half a key", frames: "0e000020 03 0100000000000000 07000000 00", broken: true},
	{name: "half a range", frames: "06000020 06 01000000 00", broken: true},
	{name: "a tag twice", frames: writeAt1 + writeAt1, broken: true},
	{name: "bytes of no read", frames: "01000040 01000000 61", broken: true},
	{name: "bytes of no write", frames: "01000060 01000000 61", broken: true},
	{name: "too many bytes", frames: writeAt1 + "03000060 01000000 616263", broken: true},
	{name: "a frame of no bytes", frames: writeAt1 + "00000060 01000000", broken: true},
	{name: "an answer to nothing", frames: done1 + "00", broken: true},
}

// play gives a Conn the frames, in pieces that it reads one by one, and then the end of its input.
// Its window 1 is writable and window 2 is not, and it has begun a read with the tag 1 if reads is set.
func play(t *testing.T, frames []byte, piece int, reads bool) (messages []string, err error) {
	c, peer := rawPair(t)
	ctx, mem := patient(t), bytes.Repeat([]byte{'.'}, 32)
	_, err1 := c.Expose(ctx, mem[8:16], true)
	_, err2 := c.Expose(ctx, mem[16:20], false)
	check(t, errors.Join(err1, err2))
	if reads {
		done := transfer(ctx, c, false, Range{mem[24:26], 1, 1})
		defer func() { <-done }()
		peer.hear(readAt1)
	}
	ended := func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.err != nil
	}
	var written uint64
	for b := range slices.Chunk(frames, piece) {
		n, _ := peer.Write(b) // which fails once c has found a violation
		for written += uint64(n); c.stream.Counters().BytesRead < written && !ended() && ctx.Err() == nil; {
			time.Sleep(10 * time.Microsecond)
		}
	}
	_ = peer.Conn.(*net.TCPConn).CloseWrite() // the same
	messages, err = receiveAll(ctx, c)
	_ = c.Close() // which may find the stream reset
	if outside := slices.Concat(mem[:8], mem[16:24], mem[26:]); len(bytes.Trim(outside, ".")) > 0 {
		t.Errorf("the peer wrote outside the window and the read: %q", mem)
	}
	if err != io.EOF && !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the input ended with %v", err)
	}
	return messages, err
}

func TestFrames(t *testing.T) {
	for _, c := range streams {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			for _, piece := range []int{1, 3, 1 << 10} {
				got, err := play(t, unhex(c.frames), piece, false)
				if !slices.Equal(got, c.want) || (err != io.EOF) != c.broken {
					t.Errorf("in pieces of %d: got %q, and then %v", piece, got, err)
				}
			}
		})
	}
}

func FuzzFrames(f *testing.F) {
	for _, c := range streams {
		f.Add(unhex(c.frames), uint8(6), false)
	}
	f.Add(unhex("02000040 01000000 6162"+done1+"00"+keysOfOne+revokeOfOne+readAt1), uint8(10), true)
	f.Fuzz(func(t *testing.T, frames []byte, piece uint8, reads bool) {
		messages, _ := play(t, frames, len(frames)/8+int(piece)+1, reads)
		size := 0
		for _, m := range messages {
			if size += PrefixSize + len(m); len(m) > testHello.MaxSize || size > len(frames) {
				t.Errorf("got the messages %q", messages)
			}
		}
	})
}

func TestFalseAnswers(t *testing.T) {
	for name, frames := range map[string]string{
		"success before the bytes": "01000040 01000000 61" + done1 + "00",
		"too many bytes":           "03000040 01000000 616263",
		"the bytes of a write":     "02000060 01000000 6162",
		"an unknown status":        done1 + "04",
	} {
		c, peer := rawPair(t)
		b := make([]byte, 3)
		done := transfer(patient(t), c, false, Range{b[:2], 1, 1})
		peer.hear(readAt1)
		peer.say(frames)
		if err := <-done; !errors.Is(err, syscall.ECONNRESET) || b[2] != 0 {
			t.Errorf("%s: got %q and %v", name, b, err)
		}
	}
}

// The peer never reads, and makes the Conn hold more and more.
func TestFloods(t *testing.T) {
	control := func(what byte, body []byte) []byte {
		return append(append(le.AppendUint32(nil, prefix(kindControl, 1+len(body))), what), body...)
	}
	whole := le.AppendUint32(unhex("0100000000000000 0000000000000000"), 1<<20)
	for name, frame := range map[string]func(i uint32) []byte{
		"reads":  func(i uint32) []byte { return control(ctlRead, append(le.AppendUint32(nil, i), whole...)) },
		"writes": func(i uint32) []byte { return control(ctlWrite, append(le.AppendUint32(nil, i), whole...)) },
		"keys": func(i uint32) []byte {
			return control(ctlKeys, append(le.AppendUint32(nil, i), make([]byte, 8+10*keySize)...))
		},
		"revokes": func(uint32) []byte { return unhex(revokeOfOne) },
	} {
		t.Run(name, func(t *testing.T) {
			if race.Enabled && name == "revokes" {
				t.Skip("it takes millions of frames")
			}
			c, peer := rawPair(t)
			_, err := c.Expose(patient(t), make([]byte, 1<<20), true)
			check(t, err)
			var frames []byte
			for i := uint32(0); err == nil; {
				if name != "revokes" || i == 0 {
					for frames = frames[:0]; len(frames) < 64<<10; i++ {
						frames = append(frames, frame(i)...)
					}
				}
				_, err = peer.Write(frames)
			}
			if _, err := receiveAll(patient(t), c); !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestAbandonedRequestsAreBounded(t *testing.T) {
	c, peer := rawPair(t)
	b := make([]byte, 2)
	for tag := range uint32(maxRequests) {
		ctx, cancel := context.WithCancel(patient(t))
		done := transfer(ctx, c, false, Range{b, 1, 1})
		peer.hear("19000020 06" + hex.EncodeToString(le.AppendUint32(nil, tag+1)) + at1)
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
	}
	ctx, cancel := context.WithTimeout(patient(t), 10*time.Millisecond)
	defer cancel()
	if err := <-transfer(ctx, c, false, Range{b, 1, 3}); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatal(err)
	}
	transfer(patient(t), c, false, Range{make([]byte, 2), 1, 1})
	peer.say("02000040 01000000 6162" + done1 + "00")
	peer.hear("19000020 06 41000000" + at1)
	if b[0] != 0 {
		t.Error("a late answer reached the memory of a call that had returned")
	}
}

var hellos = map[string]Hello{
	"534c434d 02 00 02 00001000 00004000 44332211 6869": {MaxSize: 1 << 20, Window: 4 << 20, Token: 0x11223344, Data: []byte("hi")},
	"534c434d 02 01 02 00000000 00000000 00000000 6e6f": Rejection("no"),
	"534c434d 02 02 02 00000000 00000000 00000000 6e6f": {Rejects: true, Busy: true, Data: []byte("no")},
}

func TestGoldenHellos(t *testing.T) {
	for golden, h := range hellos {
		want := unhex(golden)
		got, err := ReadHello(bytes.NewReader(want))
		if !bytes.Equal(h.Append(nil), want) || !bytes.Equal(got.Append(nil), want) || err != nil {
			t.Errorf("%+v is %x, and is read as %+v, %v; want %x", h, h.Append(nil), got, err, want)
		}
		for n := range want {
			if _, err := ReadHello(bytes.NewReader(want[:n])); !errors.Is(err, ErrNoHello) {
				t.Errorf("the first %d bytes of %x gave %v", n, want, err)
			}
		}
	}
}

func FuzzHello(f *testing.F) {
	for golden := range hellos {
		f.Add(unhex(golden))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		r := bytes.NewReader(b)
		h, err := ReadHello(r)
		switch {
		case err != nil && !errors.Is(err, syscall.ECONNREFUSED):
			t.Errorf("got %v", err)
		case err != nil:
		case len(b)-r.Len() != helloSize+len(h.Data) || len(h.Data) > MaxReason:
			t.Errorf("%+v took %d bytes", h, len(b)-r.Len())
		case !h.Rejects && (h.MaxSize < 1 || h.MaxSize > MaxSize || h.Window < PrefixSize+h.MaxSize || len(h.Data) > MaxData):
			t.Errorf("%+v was taken", h)
		}
	})
}

func TestRequestsThatWereNeverSentMakeRoomForTheNext(t *testing.T) {
	c, peer := rawPair(t)
	c.writing.try() // as a message does that the peer is slow to take
	ctx, cancel := context.WithCancel(patient(t))
	var first []<-chan error
	for range maxRequests {
		first = append(first, transfer(ctx, c, false, Range{Window: 1}))
	}
	testenv.Eventually(t, func() error {
		if c.writing.users.Load() <= maxRequests {
			return errors.New("not all wait for their turn")
		}
		return nil
	})
	next := transfer(patient(t), c, false, Range{Window: 2})
	time.Sleep(20 * time.Millisecond) // in which it begins to wait
	cancel()
	for _, done := range first {
		<-done
	}
	c.writing.give()
	peer.hear("19000020 06 41000000 0200000000000000 0000000000000000 00000000")
	peer.say("06000020 08 41000000 00")
	check(t, <-next)
}

// A fleeting context ends just after it has first been checked.
type fleeting struct {
	context.Context
	cancel context.CancelFunc
}

func (f fleeting) Err() error {
	defer f.cancel()
	return f.Context.Err()
}

// Until a call has its turn, another may clear the interruption that was meant for it.
func TestContextIsCheckedOnceTheCallHasItsTurn(t *testing.T) {
	c, _ := rawPair(t)
	ctx, cancel := context.WithCancel(patient(t))
	if n, err := c.Send(fleeting{ctx, cancel}, [][]byte{{1}}); n != 0 || !errors.Is(err, context.Canceled) {
		t.Errorf("Send gave %d and %v", n, err)
	}
}
