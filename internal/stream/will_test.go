package stream

import (
	"bytes"
	"testing"
)

const goldenWill = "\x04\x00\x30\x00" + "\x00\x00\x00\x00" + "\x02\x01\x00\x00\x00\x00\x00\x00" + "last"

func TestWillInSharedMemory(t *testing.T) {
	s, area := newStream(Config{Window: MinWindow}), make([]byte, willHeaderSize+8)
	s.BufferIn(area)
	s.Sent(0x0102)
	s.Buffer([]byte("la"), []byte("st"))
	if will := ParseWill(area); string(will.Bytes) != "last" || will.Flags != 0 {
		t.Errorf("an exit now would leave %+v", will)
	}
	if s.Buffer(nil, []byte("extra")) {
		t.Error("it accepted more than the will holds")
	}
	s.SentBuffered(1) // which the peer tells by the offset
	s.Close(false)
	if !s.SealWill() || !bytes.HasPrefix(area, []byte(goldenWill)) {
		t.Errorf("the will is %q, want %q", area, goldenWill)
	}
	s.SentBuffered(3)
	if !bytes.HasPrefix(area, make([]byte, 4)) {
		t.Errorf("with all sent, the will is %q", area)
	}
}

func TestWillThatLacksBytesIsNotSealed(t *testing.T) {
	s, area := newStream(Config{Window: MinWindow}), make([]byte, willHeaderSize+8)
	s.BufferIn(area)
	s.Buffer(nil, []byte("first"))
	s.BufferAll(nil, []byte("does not fit"))
	s.CloseWrite()
	if sealed, will := s.SealWill(), ParseWill(area); sealed || will.Flags != 0 || string(will.Bytes) != "first" {
		t.Errorf("sealed is %v, with %+v", sealed, will)
	}
}

func FuzzWill(f *testing.F) {
	f.Add([]byte(goldenWill))
	f.Add(bytes.Repeat([]byte{0xff}, 20))
	f.Fuzz(func(t *testing.T, b []byte) {
		area := make([]byte, willHeaderSize+2*MinWindow)
		copy(area, b)
		will, s := ParseWill(area), newStream(Config{Window: MinWindow})
		err := s.ArrivedLate(will.Flags, len(will.Bytes))
		if !bytes.HasPrefix(area[willHeaderSize:], will.Bytes) || s.Unread() > MinWindow || err == nil && s.Unread() != len(will.Bytes) {
			t.Errorf("a will of %d bytes left %d unread, with %v", len(will.Bytes), s.Unread(), err)
		}
	})
}
