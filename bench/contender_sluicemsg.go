package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"log"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/rcqp"
)

// messagesPerCall is the most that the batch rows send or receive in one call.
const messagesPerCall = 64

// The message API, with the default settings. As the stream's rows have no deadline,
// these have no context that can end.
func init() {
	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		contenders = append(contenders,
			&contender{
				name: "sluice-msg-" + fabric, fabric: fabric, subject: true,
				runs: runsAlone, program: messageProgram(fabric, 1),
			},
			&contender{
				name: "sluice-msg-batch-" + fabric, fabric: fabric, subject: true,
				runs: func(w *workload) bool { return w.kind == kindWrite }, program: messageProgram(fabric, messagesPerCall),
			})
	}
}

// messageProgram uses Send and Recv if perCall is 1, and otherwise their batch forms.
func messageProgram(network string, perCall int) *program {
	return &program{
		serve: func(w *workload, host string) (listener, error) {
			l, err := cm.Listen(context.Background(), network, net.JoinHostPort(host, "0"), nil)
			if err != nil {
				return nil, err
			}
			handle := echoMessages
			if w.kind == kindWrite {
				handle = func(q *rcqp.QP) error { return sinkMessages(q, w.size, perCall) }
			}
			go acceptQPs(l, handle)
			return l, nil
		},
		connect: func(ctx context.Context, w *workload, addr string) (client, error) {
			q, err := cm.Dial(ctx, network, addr, nil)
			if err != nil {
				return nil, err
			}
			c := messageClient{q, make([]byte, w.size), sync.OnceValue(q.Close)}
			if w.kind == kindWrite {
				return &messageWriter{messageClient: c, batch: slices.Repeat([][]byte{c.message}, perCall)}, nil
			}
			return &messagePinger{c}, nil
		},
	}
}

// acceptQPs runs in the server process, which any failure ends.
func acceptQPs(l *cm.Listener, handle func(*rcqp.QP) error) {
	for {
		q, err := l.Accept(context.Background())
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			log.Fatal("server: ", err)
		}
		go func() {
			if err := handle(q); err != io.EOF {
				log.Fatal("server: ", err)
			}
			q.Close()
		}()
	}
}

func echoMessages(q *rcqp.QP) error {
	ctx := context.Background()
	for {
		m, err := q.Recv(ctx)
		if err != nil {
			return err
		}
		if err := q.Send(ctx, m.Bytes()); err != nil {
			return err
		}
		if err := m.Release(); err != nil {
			return err
		}
	}
}

// sinkMessages follows the protocol of sink, but its header counts messages.
func sinkMessages(q *rcqp.QP, size, perCall int) error {
	ctx := context.Background()
	into, answer := make([]rcqp.Message, perCall), make([]byte, batchAnswerSize)
	for {
		header, err := q.Recv(ctx)
		if err != nil {
			return err
		}
		if len(header.Bytes()) != batchHeaderSize {
			return errors.New("a message is not the header that was due")
		}
		left, summed := binary.LittleEndian.Uint64(header.Bytes()), header.Bytes()[8] != 0
		if err := header.Release(); err != nil {
			return err
		}
		var sum uint32
		for left > 0 {
			n := 1
			if perCall == 1 {
				into[0], err = q.Recv(ctx)
			} else {
				n, err = q.RecvBatch(ctx, into[:min(left, uint64(perCall))])
			}
			if err == io.EOF {
				return io.ErrUnexpectedEOF
			} else if err != nil {
				return err
			}
			for _, m := range into[:n] {
				p := m.Bytes()
				if len(p) != size {
					return errors.New("a message has lost its boundaries")
				}
				if summed {
					sum = crc32.Update(sum, crc32.IEEETable, p)
				}
				if err := m.Release(); err != nil {
					return err
				}
			}
			left -= uint64(n)
		}
		binary.LittleEndian.PutUint32(answer, sum)
		if err := q.Send(ctx, answer); err != nil {
			return err
		}
	}
}

type messageClient struct {
	q       *rcqp.QP
	message []byte
	close   func() error
}

func (c *messageClient) Close() error { return c.close() }

// expect receives a message, and reports whether it has the bytes of want.
func (c *messageClient) expect(want []byte) (bool, error) {
	m, err := c.q.Recv(context.Background())
	if err != nil {
		return false, err
	}
	same := bytes.Equal(m.Bytes(), want)
	return same, m.Release()
}

type messagePinger struct{ messageClient }

func (p *messagePinger) verify() error {
	for range verifiedOperations {
		rand.Read(p.message)
		if err := p.q.Send(context.Background(), p.message); err != nil {
			return err
		}
		if same, err := p.expect(p.message); err != nil {
			return err
		} else if !same {
			return errors.New("the echo differs from the message")
		}
	}
	return nil
}

func (p *messagePinger) run(n int, times []time.Duration) error {
	ctx, watch := context.Background(), startStopwatch(times)
	for i := range n {
		if err := p.q.Send(ctx, p.message); err != nil {
			return err
		}
		m, err := p.q.Recv(ctx)
		if err != nil {
			return err
		}
		if err := m.Release(); err != nil {
			return err
		}
		watch.lap(i)
	}
	return nil
}

type messageWriter struct {
	messageClient
	batch   [][]byte // the message, as many times as one call sends it
	control [batchHeaderSize]byte
}

func (w *messageWriter) begin(n int, summed bool) error {
	binary.LittleEndian.PutUint64(w.control[:], uint64(n))
	w.control[8] = 0
	if summed {
		w.control[8] = 1
	}
	return w.q.Send(context.Background(), w.control[:])
}

func (w *messageWriter) end(wantSum uint32) error {
	same, err := w.expect(binary.LittleEndian.AppendUint32(w.control[:0], wantSum))
	if err == nil && !same {
		return errors.New("the server's checksum differs from that of the messages sent")
	}
	return err
}

func (w *messageWriter) send(messages [][]byte) error {
	if len(w.batch) == 1 {
		return w.q.Send(context.Background(), messages[0])
	}
	_, err := w.q.SendBatch(context.Background(), messages)
	return err
}

func (w *messageWriter) verify() error {
	if err := w.begin(verifiedOperations, true); err != nil {
		return err
	}
	all := make([]byte, verifiedOperations*len(w.message))
	rand.Read(all)
	for messages := range slices.Chunk(slices.Collect(slices.Chunk(all, len(w.message))), len(w.batch)) {
		if err := w.send(messages); err != nil {
			return err
		}
	}
	copy(w.message, all) // memory that was never written is one shared page, and too cheap to read
	return w.end(crc32.ChecksumIEEE(all))
}

func (w *messageWriter) run(n int, times []time.Duration) error {
	if err := w.begin(n, false); err != nil {
		return err
	}
	watch := startStopwatch(times)
	for i := 0; i < n; i += len(w.batch) {
		count := min(len(w.batch), n-i)
		if err := w.send(w.batch[:count]); err != nil {
			return err
		}
		watch.lap(i)
		if times != nil && count > 1 {
			share := times[i] / time.Duration(count)
			for j := range count {
				times[i+j] = share
			}
		}
	}
	return w.end(0)
}
