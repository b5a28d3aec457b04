package message

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"syscall"
	"testing"
)

// assemble feeds stream in pieces of the given size, as a receiver with room for three messages does.
func assemble(t *testing.T, a *Assembler, stream []byte, size int) (messages []string, err error) {
	deliver := func(m Buffer) {
		messages = append(messages, string(m.Bytes()))
		m.Release()
	}
	for piece := range slices.Chunk(stream, size) {
		for len(piece) > 0 {
			taken := a.FeedSmall(piece, 3, deliver)
			if taken > 0 {
				piece = piece[taken:]
				continue
			}
			n, m, err := a.Feed(piece)
			if err != nil {
				if _, _, again := a.Feed(piece); again == nil || !errors.Is(err, syscall.ECONNRESET) {
					t.Fatalf("got the error %v, and then %v", err, again)
				}
				return messages, err
			}
			if n == 0 {
				t.Fatal("Feed took nothing")
			}
			if m != (Buffer{}) {
				deliver(m)
			}
			piece = piece[n:]
		}
	}
	return messages, nil
}

var streams = []struct {
	name, stream    string
	want            []string
	partial, broken bool
}{
	{name: "nothing"},
	{name: "empty messages", stream: "\x00\x00\x00\x00\x00\x00\x00\x00", want: []string{"", ""}},
	{name: "up to the limit", stream: "\x01\x00\x00\x00a\x00\x00\x00\x00\x05\x00\x00\x00hello", want: []string{"a", "", "hello"}},
	{name: "half a prefix", stream: "\x01\x00\x00\x00a\x01\x00", want: []string{"a"}, partial: true},
	{name: "only a prefix", stream: "\x01\x00\x00\x00", partial: true},
	{name: "half a body", stream: "\x02\x00\x00\x00a", partial: true},
	{name: "over the limit", stream: "\x01\x00\x00\x00a\x06\x00\x00\x00", want: []string{"a"}, broken: true},
	{name: "whole and over the limit", stream: "\x01\x00\x00\x00a\x06\x00\x00\x00hello!", want: []string{"a"}, broken: true},
	{name: "negative as an int32", stream: "\xff\xff\xff\xff", broken: true},
}

func TestAssembler(t *testing.T) {
	for _, c := range streams {
		for size := 1; size <= len(c.stream)+1; size++ {
			a := Assembler{MaxSize: 5}
			got, err := assemble(t, &a, []byte(c.stream), size)
			if !slices.Equal(got, c.want) || (err != nil) != c.broken || !c.broken && a.Partial() != c.partial {
				t.Errorf("%s, in pieces of %d: got %q, partial %t, error %v", c.name, size, got, a.Partial(), err)
			}
		}
	}
}

func FuzzAssembler(f *testing.F) {
	for _, c := range streams {
		f.Add([]byte(c.stream), uint8(2), uint16(5))
	}
	f.Fuzz(func(t *testing.T, stream []byte, piece uint8, limit uint16) {
		var want []string
		rest, broken := stream, false
		for len(rest) >= PrefixSize {
			size := binary.LittleEndian.Uint32(rest)
			broken = size > uint32(limit)
			if broken || int(size) > len(rest)-PrefixSize {
				break
			}
			want, rest = append(want, string(rest[PrefixSize:][:size])), rest[PrefixSize+size:]
		}
		a := Assembler{MaxSize: int(limit)}
		got, err := assemble(t, &a, stream, int(piece)+1)
		if !slices.Equal(got, want) || (err != nil) != broken || !broken && a.Partial() != (len(rest) > 0) {
			t.Errorf("got %q, partial %t, error %v; want %q with %d bytes left", got, a.Partial(), err, want, len(rest))
		}
	})
}

func TestGoldenPrefix(t *testing.T) {
	got := make([]byte, PrefixSize)
	PutPrefix(got, 0x01020304)
	if !bytes.Equal(got, []byte{4, 3, 2, 1}) {
		t.Errorf("got %x", got)
	}
}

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
		got, count := Pack(make([]byte, c.room), c.messages)
		if string(got) != c.want || count != c.count {
			t.Errorf("with room for %d bytes: got %d messages in %q, want %d in %q", c.room, count, got, c.count, c.want)
		}
	}
}

func TestMessagesThatShareABlockHaveTheirOwnLoans(t *testing.T) {
	feed := func(fill byte) (messages []Buffer) {
		stream, _ := Pack(make([]byte, 1024), slices.Repeat([][]byte{{fill, fill}}, 2*maxLoans))
		a := Assembler{MaxSize: 2}
		a.FeedSmall(stream, 2*maxLoans, func(m Buffer) { messages = append(messages, m) })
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
