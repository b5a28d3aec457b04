package rpc

// segments is a scatter or gather list.
type segments [][]byte

func (s segments) size() (n int64) {
	for _, b := range s {
		n += int64(len(b))
	}
	return n
}

// slice returns a new list, with no empty member, of n bytes from offset on.
func (s segments) slice(offset, n int64) (part segments) {
	for _, b := range s {
		if n == 0 {
			break
		}
		if offset >= int64(len(b)) {
			offset -= int64(len(b))
			continue
		}
		b = b[offset:][:min(n, int64(len(b))-offset)]
		part, offset, n = append(part, b), 0, n-int64(len(b))
	}
	return part
}

// skip drops n bytes from the front of a list that slice made, in place.
func (s *segments) skip(n int) {
	for n > 0 {
		first := &(*s)[0]
		if n < len(*first) {
			*first = (*first)[n:]
			return
		}
		n, *s = n-len(*first), (*s)[1:]
	}
}

// fill copies b to the front.
func (s segments) fill(b []byte) {
	for i := 0; len(b) > 0; i++ {
		b = b[copy(s[i], b):]
	}
}

// joined returns the bytes, of which there are at most chunkSize, as one slice.
// If it returns a scratch, they lie there.
func (s segments) joined() ([]byte, *scratch) {
	switch len(s) {
	case 0:
		return nil, nil
	case 1:
		return s[0], nil
	}
	buf := scratches.Get().(*scratch)
	b := buf[:0]
	for _, part := range s {
		b = append(b, part...)
	}
	return b, buf
}
