package conn_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// moment gives a call time to block. A test must hold even if the call has not.
const moment = 20 * time.Millisecond

var longAgo = time.Unix(1, 0)

func patience() time.Time { return time.Now().Add(testenv.Patience) }

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// noise returns bytes in which any loss, repetition or reordering shows. Under the race
// detector, making them would take longer than sending them.
//
//go:norace
func noise(seed, n int) []byte {
	p, source := make([]byte, n+7), rand.NewPCG(uint64(seed), 0)
	for i := 0; i < n; i += 8 {
		binary.LittleEndian.PutUint64(p[i:], source.Uint64())
	}
	return p[:n:n]
}

// A task is the outcome of a function that runs on another goroutine.
type task chan error

func spawn(f func() error) task {
	done := make(task, 1)
	go func() { done <- f() }()
	return done
}

func (k task) wait(t *testing.T) error {
	t.Helper()
	select {
	case err := <-k:
		return err
	case <-time.After(testenv.Patience + 5*time.Second): // after any deadline, whose error says more
		t.Fatal("a call did not return")
		return nil
	}
}

// blocked fails the test if the task ends within a moment.
func (k task) blocked(t *testing.T) task {
	t.Helper()
	select {
	case err := <-k:
		t.Fatalf("a call that should block returned %v", err)
	case <-time.After(moment):
	}
	return k
}

func waitAll(t *testing.T, tasks ...task) {
	t.Helper()
	for _, k := range tasks {
		noError(t, k.wait(t))
	}
}

func put(w io.Writer, p []byte) error {
	n, err := w.Write(p)
	if err == nil && n != len(p) {
		return fmt.Errorf("wrote %d of %d bytes with no error", n, len(p))
	}
	return err
}

func putPieces(w io.Writer, p []byte, size int) error {
	for piece := range slices.Chunk(p, size) {
		if err := put(w, piece); err != nil {
			return err
		}
	}
	return nil
}

func errorOf[T any](_ T, err error) error { return err }

// putLast writes p and then ends the stream.
func putLast(c duplex, p []byte) error {
	if err := put(c, p); err != nil {
		return err
	}
	return c.CloseWrite()
}

// get reads exactly want.
func get(r io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", n, len(want), err)
	}
	return sameBytes(got, want)
}

// getLast reads want and then a bare io.EOF.
func getLast(r io.Reader, want []byte) error {
	if err := get(r, want); err != nil {
		return err
	}
	if n, err := r.Read(make([]byte, 1)); n != 0 || err != io.EOF {
		return errors.Join(fmt.Errorf("read %d bytes where a bare io.EOF is due", n), err)
	}
	return nil
}

func sameBytes(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	return fmt.Errorf("got %d bytes and want %d; they differ from offset %d", len(got), len(want), i)
}

func readError(r io.Reader) error {
	_, err := r.Read(make([]byte, 1))
	return err
}

// writeForever returns the error that ends a stream of writes, or blocks if nobody reads.
func writeForever(w io.Writer) error {
	for p := make([]byte, 256<<10); ; {
		if err := put(w, p); err != nil {
			return err
		}
	}
}

// wantWorking sends a message each way.
func wantWorking(t *testing.T, a, b net.Conn) {
	t.Helper()
	noError(t, put(a, []byte("ping")))
	noError(t, get(b, []byte("ping")))
	noError(t, put(b, []byte("pong")))
	noError(t, get(a, []byte("pong")))
}

// wantError checks that err matches cause and mentions every phrase.
func wantError(t *testing.T, err, cause error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, cause) {
		t.Fatalf("got %v, want %v", err, cause)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("%q does not mention %q", err, phrase)
		}
	}
}

func wantOpError(t *testing.T, err error, op string, causes ...error) {
	t.Helper()
	_ = asOpError(t, err, op, causes...)
}

// asOpError checks that err itself is a *net.OpError, as programs assert it, and
// that it matches one of the causes.
func asOpError(t *testing.T, err error, op string, causes ...error) *net.OpError {
	t.Helper()
	e, ok := err.(*net.OpError) //nolint:errorlint // the outermost value is under test
	if !ok || e.Op != op || e.Net == "" {
		t.Fatalf("got %T (%v), want a *net.OpError with Op %q and a network", err, err, op)
	}
	for _, cause := range causes {
		if errors.Is(err, cause) {
			return e
		}
	}
	if len(causes) > 0 {
		t.Fatalf("got %v, want one of %q", err, causes)
	}
	return e
}

func wantTimeout(t *testing.T, err error, op string) {
	t.Helper()
	if e := asOpError(t, err, op, os.ErrDeadlineExceeded); !e.Timeout() || !e.Temporary() {
		t.Fatalf("%v has Timeout %t and Temporary %t, want both", err, e.Timeout(), e.Temporary())
	}
}

// wantFatal checks for an error that no program will take as a reason to try again.
func wantFatal(t *testing.T, err error, op string, causes ...error) {
	t.Helper()
	if e := asOpError(t, err, op, causes...); e.Timeout() || e.Temporary() || errors.Is(err, io.EOF) {
		t.Fatalf("%v passes for a timeout, a temporary error or EOF", err)
	}
}
