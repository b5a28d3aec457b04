package message

import (
	"slices"
	"testing"
)

func TestBufferLoans(t *testing.T) {
	for _, size := range []int{0, 1, 64, 65, 4096, 4097} {
		old := NewBuffer(size)
		if b := old.Bytes(); b == nil || len(b) != size || cap(b) != size || !old.Release() {
			t.Fatalf("a loan of %d bytes has %d, and room for %d, or cannot end", size, len(b), cap(b))
		}
		next := NewBuffer(size)
		if old.Bytes() != nil || old.Release() || !next.Release() {
			t.Errorf("a loan of %d bytes outlasted its release, or ended the next", size)
		}
	}
}

func TestPackTakesSmallMessagesThatFit(t *testing.T) {
	a, b, large := []byte("a"), []byte("bc"), make([]byte, maxSmall+1)
	for _, c := range []struct {
		room, count int
		messages    [][]byte
		want        string
	}{
		{1024, 3, [][]byte{a, nil, b}, "\x01\x00\x00\x00a\x00\x00\x00\x00\x02\x00\x00\x00bc"},
		{11, 2, [][]byte{a, b, nil}, "\x01\x00\x00\x00a\x02\x00\x00\x00bc"},
		{10, 1, [][]byte{a, b, nil}, "\x01\x00\x00\x00a"},
		{1024, 1, [][]byte{a, large, b}, "\x01\x00\x00\x00a"},
		{1024, 0, [][]byte{large, a}, ""},
	} {
		got, count, err := pack(make([]byte, c.room), c.messages)
		if string(got) != c.want || count != c.count || err != nil {
			t.Errorf("with room for %d bytes: got %d messages in %q, want %d in %q", c.room, count, got, c.count, c.want)
		}
	}
}

func TestMessagesThatShareABlockHaveTheirOwnLoans(t *testing.T) {
	feed := func(fill byte) (messages []Buffer) {
		c := &Conn{maxSize: 2, promised: 1 << 10}
		stream, _, _ := pack(c.in.buf[:], slices.Repeat([][]byte{{fill, fill}}, maxLoans))
		c.in.end = len(stream)
		for c.takeSmall(); c.inbox.Len() > 0; {
			messages = append(messages, c.inbox.Pop())
		}
		if len(messages) != maxLoans || messages[0].block != messages[maxLoans-1].block {
			t.Fatalf("got %d messages, want %d in one block", len(messages), maxLoans)
		}
		return messages
	}
	old := feed('a')
	for i, m := range old {
		later := feed('b')
		if b := m.Bytes(); string(b) != "aa" || cap(b) != 2 || !m.Release() {
			t.Fatalf("after the release of those before it, message %d has %q, with room for %d", i, b, cap(b))
		}
		if m.Bytes() != nil || m.Release() {
			t.Fatalf("message %d outlasted its release", i)
		}
		for _, m := range later {
			m.Release()
		}
	}
	for i, m := range feed('c') {
		if old[i].Release() || !m.Release() {
			t.Fatalf("a stale release ended the loan of message %d", i)
		}
	}
}
