package verbs_test

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestSend(t *testing.T) {
	a, b := pair(t)
	for _, size := range []int{1, 63, 4096, 4097, 64 << 10, 128 << 10} {
		r := a.register(randomBytes(size+3), 0)
		b.recv(size, 1)
		a.post(verbs.SendWR{ID: 1 << 63, Op: verbs.OpSend, Signal: true, Buf: r.Mem[3:], Region: r})
		b.expectMessage(1, r.Mem[3:])
		a.expect(1<<63, verbs.Success)
	}
}

func TestInlineSendIsCopiedDuringThePost(t *testing.T) {
	a, b := pair(t)
	for _, size := range []int{1, 16, caps.InlineSize} {
		want := randomBytes(size)
		msg := bytes.Clone(want)
		b.recv(100, 1)
		a.post(inline(2, msg))
		clear(msg)
		b.expectMessage(1, want)
		a.expect(2, verbs.Success)
	}
}

func TestReceivePostedBeforeAccept(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a := resolve(t, netip.AddrPort{}, s.Addr())
	a.connect(nil)
	b, _ := s.take()
	b.createQueues()
	b.recv(8, 1)
	must(t, b.Accept(verbs.ConnParams{ReadDepth: readDepth}))
	a.expectEvent(verbs.Established)
	a.peer, b.peer = b, a
	a.post(inline(2, []byte("first")))
	b.expectMessage(1, []byte("first"))
}

// Each round fills both queues in one call, and signals only its last send.
func TestFullQueuesKeepOrder(t *testing.T) {
	a, b := pair(t)
	for range 3 {
		var (
			ids []uint64
			wrs []verbs.SendWR
		)
		for i := range caps.SendDepth {
			wr := inline(uint64(i), randomBytes(1+i))
			wr.Signal = i == caps.SendDepth-1
			ids, wrs = append(ids, wr.ID), append(wrs, wr)
		}
		b.recv(caps.InlineSize, ids...)
		a.post(wrs...)
		for _, wr := range wrs {
			b.expectMessage(wr.ID, wr.Buf)
		}
		a.expect(ids[len(ids)-1], verbs.Success)
	}
}

func TestArmFiresOnceForEachArming(t *testing.T) {
	a, b := pair(t)
	rounds := 1000
	if testenv.InVM() {
		rounds = 50
	}
	for range rounds {
		b.recv(8, 1)
		must(t, b.qp.Arm())
		a.post(inline(2, []byte("wake")))
		await(t, b.fired, "completion event")
		b.expectMessage(1, []byte("wake"))
		a.expect(2, verbs.Success)
	}

	// All handlers share a goroutine, so a's event comes after any for b.
	a.transfer([]byte("unarmed"))
	must(t, a.qp.Arm())
	b.transfer([]byte("armed"))
	await(t, a.fired, "completion event")
	if len(b.fired) > 0 {
		t.Error("a CQ that was not armed fired")
	}
}

func TestArmingLeavesTheHandshakeAlone(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a := resolve(t, netip.AddrPort{}, s.Addr())
	a.connect(nil)
	b, _ := s.take()
	b.accept([]byte("answer"))
	for range 100 {
		must(t, a.qp.Arm())
	}
	checkPrivate(t, a.expectEvent(verbs.Established).Private, []byte("answer"))
}

// siw reports success and then ends the connection.
func TestSendWithNoReceiveIsFatal(t *testing.T) {
	a, b := pair(t)
	a.post(inline(1, []byte("unexpected")))
	if a.Device().Limits().IWARP {
		a.expectFailure()
	} else {
		a.expect(1, verbs.RNRRetryExceeded)
	}
	if b.poll(); len(b.polled) > 0 {
		t.Errorf("the receiver got %+v", b.polled)
	}
}

func TestUnsignalledFailureCompletes(t *testing.T) {
	a, b := pair(t)
	b.recv(64, 1)
	r := a.register(make([]byte, 8192), 0)
	short := a.register(r.Mem[:32], 0)
	a.post(verbs.SendWR{ID: 2, Op: verbs.OpSend, Buf: r.Mem[:64], Region: short})
	if c := a.next(); c.ID != 2 || c.Status == verbs.Success {
		t.Errorf("a send from beyond its region gave %+v", c)
	}
}

func TestMessageLargerThanItsReceive(t *testing.T) {
	a, b := pair(t)
	r := b.register(make([]byte, 64), verbs.LocalWrite)
	must(t, b.qp.Post([]verbs.RecvWR{{ID: 1, Buf: r.Mem[:8], Region: r}}, nil))
	a.post(inline(2, bytes.Repeat([]byte{1}, 32)))
	if c := b.next(); c.ID != 1 || c.Status == verbs.Success {
		t.Errorf("the receive gave %+v", c)
	}
	if bytes.IndexByte(r.Mem[8:], 1) >= 0 {
		t.Error("the message was written beyond its buffer")
	}
}

// A software device drops the completion and raises an asynchronous event.
func TestCQOverrunIsReported(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a := resolve(t, netip.AddrPort{}, s.Addr())
	depth, err := a.CreateCQ(2)
	must(t, err)
	a.qp, _, err = a.CreateQP(caps, a)
	must(t, err)
	must(t, a.Connect(verbs.ConnParams{ReadDepth: readDepth}))
	b, _ := s.take()
	b.accept(nil)
	a.expectEvent(verbs.Established)

	var wrs []verbs.SendWR
	for id := range uint64(depth + 2) {
		b.recv(8, id)
		wr := inline(id, []byte("x"))
		wr.Region = a.register(wr.Buf, 0)
		wrs = append(wrs, wr)
	}
	_ = a.qp.Post(nil, wrs) // the QP may fail before all of it is posted
	for await(t, a.events, "asynchronous event").Kind != verbs.Fatal {
		t.Log("another event came first")
	}
}
