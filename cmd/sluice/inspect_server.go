package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/setup"
)

// Each check has a control connection, on which every message is a 32-bit length and JSON.
// The client sends one request, and the server a reply. If the check needs connections of
// its own, the reply has the port for them, and after a trial the server adds its outcome.
// It frees everything when the client closes.
type request struct {
	// Check is askSurvey, askCalls or the name of a trial.
	Check string
	// Subject says that the server plays the subject.
	Subject bool
	Token   string
}

type reply struct {
	Error  string
	Port   uint16
	Survey *survey
}

const (
	askSurvey = "survey"
	askCalls  = "calls"

	maxRequest = 1 << 10
	maxReply   = 1 << 20
)

func writeMessage(w io.Writer, v any) error {
	body, err := json.Marshal(v)
	if err == nil {
		_, err = w.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...))
	}
	return err
}

func readMessage(r io.Reader, limit uint32, v any) error {
	var size uint32
	if err := binary.Read(r, binary.LittleEndian, &size); err != nil {
		return err
	}
	if size > limit {
		return fmt.Errorf("a message of %d bytes is not one that sluice perf sends", size)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return json.Unmarshal(body, v)
}

// A responder is the server's side of one check.
type responder struct {
	host host
	// addr is where the client reached the server.
	addr netip.Addr
	// transports are those that the server listens on. Without RDMA it checks no device.
	transports []conn.Transport
}

func (r responder) serve(ctx context.Context, control io.ReadWriter) error {
	var req request
	if err := readMessage(control, maxRequest, &req); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		_, _ = control.Read(make([]byte, 1)) // whatever comes, the client is done
		cancel()
	}()
	if req.Check == askSurvey {
		s, _ := takeSurvey(ctx, r.host)
		return writeMessage(control, reply{Survey: &s})
	}
	if err := r.play(ctx, control, req); err != nil {
		return writeMessage(control, reply{Error: err.Error()})
	}
	return nil
}

// play returns an error only if it has not replied.
func (r responder) play(ctx context.Context, control io.Writer, req request) error {
	known := slices.IndexFunc(trials, func(t trial) bool { return t.name == req.Check })
	switch {
	case !slices.Contains(r.transports, conn.RDMA):
		return fmt.Errorf("it listens on %v, and not on rdma; its log and its findings say why", r.transports)
	case r.addr.IsLoopback() && !r.host.backend.Loopback:
		return setup.ErrLoopback
	case req.Check == askCalls:
		return r.serveCalls(ctx, control)
	case known < 0:
		return fmt.Errorf("it has no check %.40q; run the same version of sluice on both hosts", req.Check)
	}
	provider, err := r.host.openRDMA()
	if err != nil {
		return err
	}
	l, err := listenBare(provider, r.addr, req.Token)
	if err != nil {
		return err
	}
	defer l.close()
	if err := writeMessage(control, reply{Port: l.inner.Addr().Port()}); err != nil {
		return err
	}
	var p player
	p.end(r.runTrial(ctx, l, trials[known], req.Subject, &p))
	// The connections outlast the client's part, which a disconnect could disturb.
	if writeMessage(control, p.outcome) == nil {
		<-ctx.Done()
	}
	for _, c := range p.conns {
		_, _ = c.close() // nobody is left to tell
	}
	return nil
}

func (r responder) runTrial(ctx context.Context, l *bareListener, t trial, subject bool, p *player) error {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	for range t.conns {
		ep, err := l.next(ctx)
		if err != nil {
			return err
		}
		c := newBareConn(ep)
		p.conns = append(p.conns, c)
		if err := c.establish(ctx, ep.Accept, nil); err != nil {
			return err
		}
		if err := c.introduce(ctx, r.host, false); err != nil {
			return err
		}
	}
	return t.role(subject)(ctx, p)
}
