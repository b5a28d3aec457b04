package vector

import (
	"bytes"
	"errors"
	"os"
	"testing"
	"time"
)

func pieces() [][]byte { return bytes.Split([]byte(",ab,,c,defg,"), []byte(",")) }

func TestEveryRange(t *testing.T) {
	const whole = "abcdefg"
	for offset := range len(whole) + 1 {
		for n := range len(whole) + 2 {
			want := whole[offset:min(offset+n, len(whole))]
			for _, got := range [][][]byte{Range(pieces(), int64(offset), int64(n)), Take(nil, Skip(pieces(), offset), n)} {
				if joined := bytes.Join(got, nil); string(joined) != want || Size(got) != int64(len(want)) {
					t.Errorf("%d bytes at %d are %q", n, offset, got)
				}
				for _, b := range got {
					if len(b) == 0 {
						t.Errorf("%d bytes at %d have an empty slice", n, offset)
					}
				}
			}
		}
	}
}

// A hesitant writer takes two bytes, and is then interrupted.
type hesitant struct {
	got     []byte
	expired bool
}

func (h *hesitant) WriteBuffers(bufs ...[]byte) (int, error) {
	if h.expired {
		return 0, errors.New("the deadline was not cleared")
	}
	b := bytes.Join(Take(nil, bufs, 2), nil)
	h.got, h.expired = append(h.got, b...), Size(bufs) > 2
	if h.expired {
		return len(b), os.ErrDeadlineExceeded
	}
	return len(b), nil
}

func (h *hesitant) SetWriteDeadline(t time.Time) error {
	h.expired = !t.IsZero()
	return nil
}

func TestWriteGoesOnUntilItIsStopped(t *testing.T) {
	errStop := errors.New("stop")
	for stopAt, want := range map[int]error{2: errStop, 6: errStop, 8: nil} {
		w := new(hesitant)
		left, begun, err := Write(w, pieces(), func() error {
			if len(w.got) == stopAt {
				return errStop
			}
			return nil
		})
		rest, _ := Rest(left)
		if !errors.Is(err, want) || !begun || len(w.got) != min(stopAt, 7) || string(w.got)+string(rest) != "abcdefg" {
			t.Errorf("stopping at %d wrote %q and left %q, with %v", stopAt, w.got, rest, err)
		}
	}
}
