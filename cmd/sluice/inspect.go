package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"
)

const (
	// trialTimeout is longer than a card takes to give up on a packet.
	trialTimeout = 20 * time.Second
	// checkTimeout bounds any one check, even if a driver hangs.
	checkTimeout = time.Minute
)

// An inspector is the client's side of the checks of a device, on one host or between two.
type inspector struct {
	host host
	// local may be invalid, which leaves the choice to the route.
	local netip.Addr
	// open makes a control connection, and says at which address the server is.
	open func(context.Context) (io.ReadWriteCloser, netip.Addr, error)
	// twoHosts says that the server's device needs checking as well.
	twoHosts bool
	duration time.Duration
	log      io.Writer
}

// measurements are the figures of one port, or of one pair of hosts.
type measurements struct {
	Name    string      `json:"name"`
	Device  string      `json:"device,omitempty"`
	Timings []timing    `json:"timings"`
	Calls   []callRates `json:"calls"`
	// These are the ReadThreshold that suits each form of call, or zero if it is not known.
	PlainThreshold  int `json:"plain_read_threshold,omitempty"`
	BufferThreshold int `json:"buffer_read_threshold,omitempty"`
}

// A trialResult is what one trial gave.
type trialResult struct {
	subject, witness  outcome
	kind              deviceKind
	setUps, teardowns []time.Duration
}

// run makes every check, whatever becomes of the others. prefix goes before their names.
func (in *inspector) run(ctx context.Context, name, prefix string) (found findings, m measurements) {
	m = measurements{Name: name}
	kind := unknown
	var setUps, teardowns []time.Duration
	for _, t := range trials {
		ends := []string{""}
		if in.twoHosts && !t.once {
			ends = []string{"client", "server"}
		}
		for _, end := range ends {
			label := prefix + strings.TrimSpace(end+" "+t.name)
			fmt.Fprintf(in.log, "checking %s\n", label)
			r, err := within(ctx, checkTimeout, func(ctx context.Context) (trialResult, error) {
				return in.try(ctx, t, end == "server")
			})
			if ctx.Err() != nil {
				found.add(label, failed, "interrupted")
				return found, m
			}
			if err != nil {
				found.add(label, failed, "%v", err)
				continue
			}
			s, detail := verdict(r.subject, r.witness)
			found.add(label, s, "%s", detail)
			for _, timed := range r.subject.Timings {
				timed.End = end
				m.Timings = append(m.Timings, timed)
			}
			kind, setUps, teardowns = r.kind, append(setUps, r.setUps...), append(teardowns, r.teardowns...)
		}
	}
	if len(setUps) > 0 {
		m.Timings = append(m.Timings, newTiming("set up a connection", setUps), newTiming("tear down a connection", teardowns))
	}
	m.Device = kind.String()
	fmt.Fprintln(in.log, "comparing READ with streaming")
	rates, err := within(ctx, checkTimeout, in.compare)
	m.Calls = rates
	if err != nil {
		found.add(prefix+"threshold", failed, "%v", err)
	} else {
		s, detail := m.suggest()
		found.add(prefix+"threshold", s, "%s", detail)
	}
	return found, m
}

// A session is a control connection whose request the server has granted.
type session struct {
	io.ReadWriteCloser
	reply
	// server is the address for the check's own connections.
	server netip.AddrPort
}

func (in *inspector) begin(ctx context.Context, req request) (*session, error) {
	control, addr, err := in.open(ctx)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = control.Close() }) // ends a read that waits; ctx ends with the check
	s := &session{ReadWriteCloser: control}
	err = writeMessage(control, req)
	if err == nil {
		err = readMessage(control, maxReply, &s.reply)
	}
	switch {
	case err != nil:
	case s.Error != "":
		err = fmt.Errorf("the server: %s", s.Error)
	default:
		s.server = netip.AddrPortFrom(addr, s.Port)
		return s, nil
	}
	_ = control.Close()
	return nil, err
}

func (in *inspector) survey(ctx context.Context) (*survey, error) {
	s, err := in.begin(ctx, request{Check: askSurvey})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	if s.Survey == nil {
		return nil, errors.New("the server sent no findings")
	}
	return s.Survey, nil
}

// try runs one trial. It returns an error if that could not begin.
func (in *inspector) try(ctx context.Context, t trial, onServer bool) (r trialResult, err error) {
	token := rand.Text()
	s, err := in.begin(ctx, request{Check: t.name, Subject: onServer, Token: token})
	if err != nil {
		return r, err
	}
	defer s.Close()
	var p player
	defer func() {
		for _, c := range p.conns {
			took, closeErr := c.close()
			r.teardowns = append(r.teardowns, took)
			if closeErr != nil {
				err = errors.Join(err, fmt.Errorf("tearing down: %w", closeErr))
			}
		}
	}()
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	var theirs outcome
	for range t.conns {
		took, err := in.dial(ctx, s.server, token, &p)
		if errors.Is(err, errLost) {
			err = withServersCause(ctx, s, err)
		}
		if err != nil {
			return r, fmt.Errorf("connecting: %w", err)
		}
		r.setUps = append(r.setUps, took)
	}
	if first := p.conns[0]; first.own.Software || first.peer.Software {
		r.kind = software
	}
	p.end(t.role(!onServer)(ctx, &p))
	if err := readMessage(s, maxReply, &theirs); err != nil {
		theirs = outcome{Error: "the server gave no result: " + err.Error(), Lost: true}
	}
	r.subject, r.witness = p.outcome, theirs
	if onServer {
		r.subject, r.witness = theirs, p.outcome
	}
	return r, nil
}

// withServersCause adds the server's reason for ending a connection. A server that never
// saw the connection is still waiting for it, and gets only a moment.
func withServersCause(ctx context.Context, control io.Reader, err error) error {
	theirs, _ := within(ctx, time.Second, func(context.Context) (o outcome, err error) {
		err = readMessage(control, maxReply, &o)
		return o, err
	})
	if theirs.Error == "" {
		return err
	}
	return fmt.Errorf("%w; the server: %s", err, theirs.Error)
}

// dial adds a connection to p, and returns how long it took to be established.
func (in *inspector) dial(ctx context.Context, server netip.AddrPort, token string, p *player) (time.Duration, error) {
	provider, err := in.host.openRDMA()
	if err != nil {
		return 0, err
	}
	start := time.Now()
	ep, err := provider.Resolve(ctx, netip.AddrPortFrom(in.local, 0), server)
	if err != nil {
		return 0, err
	}
	c := newBareConn(ep)
	p.conns = append(p.conns, c)
	if err := c.establish(ctx, ep.Connect, []byte(token)); err != nil {
		return 0, err
	}
	took := time.Since(start)
	return took, c.introduce(ctx, in.host, true)
}
