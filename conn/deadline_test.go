package conn_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"testing"
	"time"
)

func TestPastDeadlineFailsCallsThatCouldProceed(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		noError(t, put(b, []byte("ab")))
		noError(t, get(a, []byte("a")))
		noError(t, a.SetDeadline(longAgo))
		for range 2 {
			wantTimeout(t, readError(a), "read")
			wantTimeout(t, put(a, []byte("never sent")), "write")
		}
		noError(t, a.SetDeadline(time.Time{}))
		waitAll(t, spawn(func() error { return get(a, []byte("b")) }))
		wantWorking(t, a, b)
	})
}

func TestDeadlinesOfTheTwoDirectionsAreApart(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		noError(t, a.SetReadDeadline(longAgo))
		noError(t, b.SetWriteDeadline(longAgo))
		// b's library must go on granting credit although b may not write.
		data := noise(1, s.bulk()/4)
		waitAll(t, spawn(func() error { return put(a, data) }), spawn(func() error { return get(b, data) }))
	})
}

func TestDeadlineNeverFiresEarly(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		for d := time.Nanosecond; d < 50*time.Millisecond; d *= 5 {
			deadline := time.Now().Add(d)
			noError(t, a.SetReadDeadline(deadline))
			wantTimeout(t, spawn(func() error { return readError(a) }).wait(t), "read")
			if early := time.Until(deadline); early > 0 {
				t.Fatalf("a deadline of %v fired %v early", d, early)
			}
		}
		noError(t, a.SetReadDeadline(patience()))
		wantWorking(t, a, b)
	})
}

func TestNewDeadlineWakesEveryBlockedCall(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for _, delay := range []time.Duration{-time.Hour, moment} {
			a, _ := s.pair(t)
			noError(t, a.SetDeadline(time.Time{}))
			read, write := func() error { return readError(a) }, func() error { return writeForever(a) }
			readers, writers := []task{spawn(read), spawn(read)}, []task{spawn(write), spawn(write).blocked(t)}
			noError(t, a.SetDeadline(time.Now().Add(delay)))
			for i := range 2 {
				wantTimeout(t, readers[i].wait(t), "read")
				wantTimeout(t, writers[i].wait(t), "write")
			}
		}
	})
}

func TestReplacedDeadlineDoesNotFire(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		for _, later := range []time.Time{{}, patience(), time.Now().AddDate(500, 0, 0)} {
			first := time.Now().Add(moment / 2)
			noError(t, a.SetReadDeadline(first))
			noError(t, a.SetReadDeadline(later))
			reader := spawn(func() error { return get(a, []byte("x")) }).blocked(t)
			noError(t, put(b, []byte("x")))
			waitAll(t, reader)
		}
	})
}

func TestDeadlineExtendedUnderABlockedRead(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		first := time.Now().Add(10 * moment)
		noError(t, a.SetReadDeadline(first))
		reader := spawn(func() error { return get(a, []byte("x")) })
		time.Sleep(moment)
		noError(t, a.SetReadDeadline(patience()))
		inTime := time.Now().Before(first)
		time.Sleep(time.Until(first) + moment)
		noError(t, put(b, []byte("x")))
		// On a stalled machine the first deadline may have passed by right.
		if err := reader.wait(t); inTime || !errors.Is(err, os.ErrDeadlineExceeded) {
			noError(t, err)
		}
	})
}

// net/http aborts its background Read like this on every request.
func TestAbortedReadsLoseNothing(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		for _, want := range noise(2, scaled(400)) {
			got := make([]byte, 1)
			reader := spawn(func() error { _, err := a.Read(got); return err })
			noError(t, put(b, []byte{want}))
			noError(t, a.SetReadDeadline(longAgo))
			err := reader.wait(t)
			noError(t, a.SetReadDeadline(patience()))
			if err != nil {
				wantTimeout(t, err, "read")
				_, err = io.ReadFull(a, got)
				noError(t, err)
			}
			noError(t, sameBytes(got, []byte{want}))
		}
	})
}

func TestTimedOutReadLeavesTheSliceAlone(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		abandoned := make([]byte, 64<<10)
		noError(t, a.SetReadDeadline(time.Now().Add(moment)))
		_, err := a.Read(abandoned)
		wantTimeout(t, err, "read")
		noError(t, a.SetReadDeadline(patience()))
		data := noise(3, len(abandoned))
		waitAll(t, spawn(func() error { return put(b, data) }), spawn(func() error { return get(a, data) }))
		noError(t, sameBytes(abandoned, make([]byte, len(abandoned))))
	})
}

// fillUntilTimeout writes chunks that nobody reads. It returns the bytes that
// write counted as sent, and the rest of the chunk at which it timed out.
func fillUntilTimeout(t *testing.T, c duplex, op string, write func([]byte) (int, error)) (sent, rest []byte) {
	t.Helper()
	noError(t, c.SetWriteBuffer(smallBuffer))
	for seed := 0; ; seed++ {
		chunk := noise(seed, 256<<10-7)
		scratch := bytes.Clone(chunk)
		noError(t, c.SetWriteDeadline(time.Now().Add(2*moment)))
		n, err := write(scratch)
		clear(scratch) // the slice is the caller's again, even after a timeout
		sent = append(sent, chunk[:n]...)
		if err != nil {
			wantTimeout(t, err, op)
			if len(sent) > 0 {
				return sent, chunk[n:]
			}
		}
	}
}

func TestTimedOutWriteCountsExactly(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		sent, _ := fillUntilTimeout(t, a, "write", a.Write)
		// TLS closes with the write deadline in the past.
		closer := spawn(a.Close)
		noError(t, getLast(b, sent))
		waitAll(t, closer)
	})
}

func TestTimedOutWriteResumes(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		sent, rest := fillUntilTimeout(t, a, "write", a.Write)
		rest = rest[:min(len(rest), s.bulk()/4)]
		noError(t, a.SetWriteDeadline(patience()))
		writer := spawn(func() error { return putLast(a, rest) })
		noError(t, getLast(b, append(sent, rest...)))
		waitAll(t, writer)
	})
}

func TestStreamSurvivesAStormOfDeadlines(t *testing.T) {
	// resume repeats call on what is left of p, as HTTP/2 and NATS do.
	resume := func(call func([]byte) (int, error), p []byte) error {
		for limit := patience(); len(p) > 0; {
			n, err := call(p)
			if err != nil && (!errors.Is(err, os.ErrDeadlineExceeded) || time.Now().After(limit)) {
				return err
			}
			p = p[n:]
			if err != nil {
				time.Sleep(50 * time.Microsecond) // leave a processor to the setters
			}
		}
		return nil
	}
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		stop := make(chan struct{})
		var setters []task
		for _, set := range []func(time.Time) error{a.SetDeadline, a.SetWriteDeadline, b.SetDeadline, b.SetReadDeadline} {
			setters = append(setters, spawn(func() error {
				for i := 0; ; i++ {
					select {
					case <-stop:
						return nil
					case <-time.After(200 * time.Microsecond):
					}
					if err := set(time.Now().Add(time.Duration(i%7-1) * 200 * time.Microsecond)); err != nil {
						return err
					}
				}
			}))
		}
		data := noise(4, s.bulk()/2)
		got := make([]byte, len(data))
		writer, reader := spawn(func() error { return resume(a.Write, data) }), spawn(func() error { return resume(b.Read, got) })
		err := errors.Join(writer.wait(t), reader.wait(t))
		close(stop)
		waitAll(t, setters...)
		noError(t, errors.Join(err, sameBytes(got, data)))
	})
}
