package link

import (
	"encoding/hex"
	"testing"
)

func TestGoldenFrame(t *testing.T) {
	const wire = "0201" + "0403" + "0807060504030201" + "100f0e0d0c0b0a09"
	want := header{flags: 0x0102, credits: 0x0304, offset: 0x0102030405060708, large: 0x090a0b0c0d0e0f10}
	b := make([]byte, HeaderSize)
	if want.put((*[HeaderSize]byte)(b)); hex.EncodeToString(b) != wire {
		t.Errorf("encoded %x, want %s", b, wire)
	}
	if got := parseHeader((*[HeaderSize]byte)(b)); got != want {
		t.Errorf("parsed %+v", got)
	}
	if flagMore != 1 || flagShrink != 2 || flagCredit != 4 || FlagEnd != 8 || flagProbe != 16 || flagOpen != 32 {
		t.Error("a flag has changed its number")
	}
}

func TestDepthsFitWhatWasGranted(t *testing.T) {
	for recvQueue := range 20 {
		for sendQueue := range 24 {
			for cq := range 40 {
				d := depths{DefaultDepth, DefaultDepth, 4}
				possible := recvQueue >= MinRecvDepth && sendQueue >= MinSendDepth && cq >= MinRecvDepth+MinSendDepth
				if ok := d.fit(recvQueue, sendQueue, cq); ok != possible {
					t.Fatalf("fit(%d, %d, %d) = %v", recvQueue, sendQueue, cq, ok)
				}
				if possible && (d.recv > recvQueue || d.send+d.read > sendQueue || d.total() > cq || d.send < MinSendDepth ||
					d.read == 0 && sendQueue > MinSendDepth && cq > MinRecvDepth+MinSendDepth) {
					t.Fatalf("fit(%d, %d, %d) gave %+v", recvQueue, sendQueue, cq, d)
				}
			}
		}
	}
}
