package conn_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

var errBrokenDisk = errors.New("the disk broke")

// A writerFunc has no ReadFrom, so WriteTo cannot hand its work over.
type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func wantCopied(t *testing.T, n int64, err error, wantN int, wantErr error) {
	t.Helper()
	if n != int64(wantN) || !errors.Is(err, wantErr) {
		t.Fatalf("got %d, %v; want %d, %v", n, err, wantN, wantErr)
	}
}

func TestReadFrom(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		data := noise(1, s.bulk()/4)
		path := filepath.Join(t.TempDir(), "data")
		noError(t, os.WriteFile(path, slices.Concat(data, data), 0o600))
		file, err := os.Open(path)
		noError(t, err)
		defer file.Close()

		a, b := s.pair(t)
		for _, source := range []struct {
			io.Reader
			want []byte
			err  error
		}{
			{io.LimitReader(file, int64(len(data))), data, nil},
			{file, data, nil},
			{file, nil, nil},
			{iotest.DataErrReader(bytes.NewReader(data[:5000])), data[:5000], nil},
			{iotest.OneByteReader(bytes.NewReader(data[:100])), data[:100], nil},
			{io.MultiReader(bytes.NewReader(data), iotest.ErrReader(errBrokenDisk)), data, errBrokenDisk},
		} {
			reader := spawn(func() error { return get(b, source.want) })
			n, err := a.ReadFrom(source.Reader)
			wantCopied(t, n, err, len(source.want), source.err)
			waitAll(t, reader)
		}
		wantWorking(t, a, b)
	})
}

func TestReadFromABlockedSource(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		source, feed := io.Pipe()
		defer feed.Close()
		copier := spawn(func() error { _, err := a.ReadFrom(source); return err })
		noError(t, put(feed, []byte("early")))
		noError(t, get(b, []byte("early")))

		// The source still holds a buffer of ReadFrom's, which Close must neither wait for nor unmap.
		waitAll(t, spawn(a.Close))
		noError(t, getLast(b, nil))
		noError(t, put(feed, []byte("late")))
		wantCopied(t, 0, copier.wait(t), 0, net.ErrClosed)
	})
}

func TestTimedOutReadFromCountsExactly(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		sent, _ := fillUntilTimeout(t, a, "readfrom", func(p []byte) (int, error) {
			n, err := a.ReadFrom(bytes.NewReader(p))
			return int(n), err
		})
		noError(t, a.CloseWrite())
		noError(t, getLast(b, sent))
	})
}

func TestWriteTo(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		data := noise(2, s.bulk()/2)
		writer := spawn(func() error { return putLast(a, data) })
		noError(t, get(b, data[:3]))
		var got bytes.Buffer
		n, err := b.WriteTo(writerFunc(got.Write))
		wantCopied(t, n, err, len(data)-3, nil)
		noError(t, sameBytes(got.Bytes(), data[3:]))
		waitAll(t, writer)
	})
}

func TestWriteToReportsFailures(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for _, c := range []struct{ returned, want error }{{errBrokenDisk, errBrokenDisk}, {nil, io.ErrShortWrite}} {
			a, b := s.pair(t)
			noError(t, put(a, []byte("abc")))
			n, err := b.WriteTo(writerFunc(func([]byte) (int, error) { return 1, c.returned }))
			wantCopied(t, n, err, 1, c.want)
		}
		_, b := s.pair(t)
		noError(t, b.SetReadDeadline(time.Now().Add(moment)))
		_, err := b.WriteTo(writerFunc(io.Discard.Write))
		wantTimeout(t, err, "writeto")
	})
}

func TestWriteToKeepsItsSliceValidAcrossClose(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		data := noise(3, 1000)
		noError(t, put(a, data))
		_, err := b.WriteTo(writerFunc(func(p []byte) (int, error) {
			waitAll(t, spawn(b.Close))
			noError(t, sameBytes(p, data[:len(p)]))
			return len(p), nil
		}))
		wantCopied(t, 0, err, 0, net.ErrClosed)
	})
}

func TestCopyEchoesAndRelays(t *testing.T) {
	relay := func(to, from duplex) task {
		return spawn(func() error {
			_, err := io.Copy(to, from)
			return errors.Join(err, to.CloseWrite())
		})
	}
	onAll(t, func(t *testing.T, s stack) {
		client, front := s.pair(t)
		back, server := s.pair(t)
		data := noise(4, s.bulk()/4)
		waitAll(t, relay(back, front), relay(server, server), relay(front, back),
			spawn(func() error { return putLast(client, data) }), spawn(func() error { return getLast(client, data) }))
	})
}

// scatter cuts p into slices of many sizes, some of them empty.
func scatter(p []byte) (bufs [][]byte) {
	for i := 0; len(p) > 0; i++ {
		n := min(len(p), []int{0, 1, 9, 300, 0, 4096, 70_001}[i%7])
		bufs, p = append(bufs, p[:n]), p[n:]
	}
	return append(bufs, nil)
}

func TestNetBuffersArriveInOrder(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		data := noise(5, s.bulk()/4)
		reader := spawn(func() error { return get(b, data) })
		bufs := net.Buffers(scatter(data))
		n, err := bufs.WriteTo(a)
		wantCopied(t, n, err, len(data), nil)
		waitAll(t, reader)
	})
}

func TestWriteBuffersIsOneWrite(t *testing.T) {
	onSluice(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		n, err := a.(*conn.Conn).WriteBuffers(nil)
		wantCopied(t, n, err, 0, nil)

		records := [][]byte{noise(6, s.bulk()/4), noise(7, s.bulk()/4)}
		var writers []task
		for _, record := range records {
			writers = append(writers, spawn(func() error {
				bufs := scatter(record)
				n, err := a.(*conn.Conn).WriteBuffers(bufs)
				if err == nil && (n != int64(len(record)) || !slices.EqualFunc(bufs, scatter(record), bytes.Equal)) {
					return errors.New("WriteBuffers miscounted, or changed its argument")
				}
				return err
			}))
		}
		got := make([]byte, 2*len(records[0]))
		_, err = io.ReadFull(b, got)
		noError(t, err)
		if !bytes.HasPrefix(got, records[0]) {
			slices.Reverse(records)
		}
		noError(t, sameBytes(got, slices.Concat(records...)))
		waitAll(t, writers...)
	})
}

func TestTimedOutWriteBuffersCountsExactly(t *testing.T) {
	onSluice(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		sent, _ := fillUntilTimeout(t, a, "writev", func(p []byte) (int, error) {
			n, err := a.(*conn.Conn).WriteBuffers(scatter(p))
			return int(n), err
		})
		noError(t, a.CloseWrite())
		noError(t, getLast(b, sent))
	})
}
