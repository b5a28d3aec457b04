package main

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func inspectorOn(p verbs.Provider) *inspector {
	return inspector{host: hostOn(p), duration: time.Millisecond, log: io.Discard}.against(netip.MustParseAddr("127.0.0.1"))
}

func TestChecksPassOnEveryCardModel(t *testing.T) {
	for name, profile := range faulty.Devices {
		t.Run(name, func(t *testing.T) {
			card := faulty.Wrap(softProvider(t), profile)
			found, m := inspectorOn(card).run(t.Context(), name, "")
			if err := card.Violations(); err != nil || !found.passed() || len(found) != len(trials)+1 {
				t.Errorf("%v\n%s", err, found.text())
			}
			found.expect(t, "threshold", good, "the fastest ReadThreshold")
			expectIn(t, m.text(), "deregister 4 KiB", "set up a connection", "4 MiB")
			switch name {
			case "mlx5":
				found.expect(t, "key revoked", good, "invalidation")
				found.expect(t, "key reused", good, "old one was refused")
				found.expect(t, "key confined", good, "another connection")
				expectIn(t, m.text(), "free a window")
			case "irdma":
				found.expect(t, "inline", good, "48 bytes granted")
				found.expect(t, "key revoked", good, "deregistration")
				found.expect(t, "key confined", warning, "TrustPeers")
			case "cxgb4":
				found.expect(t, "inline", good, "none granted")
			}
		})
	}
}

// A liar is a device on which edit changes each work request, unknown to its poster.
type liar struct {
	verbs.Provider
	edit func(*verbs.SendWR)
}

func (l *liar) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	ep, err := l.Provider.Resolve(ctx, local, remote)
	if err != nil {
		return nil, err
	}
	return lyingEndpoint{ep, l}, nil
}

type lyingEndpoint struct {
	verbs.Endpoint
	liar *liar
}

func (e lyingEndpoint) CreateQP(want verbs.Caps, h verbs.Handler) (verbs.QP, verbs.Caps, error) {
	qp, got, err := e.Endpoint.CreateQP(want, h)
	return &lyingQP{QP: qp, liar: e.liar}, got, err
}

// A lyingQP also holds back inline sends until the next poll, as a device that ignores the flag may.
type lyingQP struct {
	verbs.QP
	liar *liar
	held []verbs.SendWR
}

func (q *lyingQP) Post(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	for i := range sends {
		q.liar.edit(&sends[i])
	}
	if len(sends) > 0 && sends[0].Op == verbs.OpSendInline {
		q.held, sends = append(q.held, sends...), nil
	}
	return q.QP.Post(recvs, sends)
}

func (q *lyingQP) Poll(out []verbs.Completion) (int, bool, error) {
	if held := q.held; held != nil {
		q.held = nil
		if err := q.QP.Post(nil, held); err != nil {
			return 0, false, err
		}
	}
	return q.QP.Poll(out)
}

func TestChecksCatchALyingDevice(t *testing.T) {
	soft := softProvider(t)
	l := must[*bareListener](t)(listenBare(soft, netip.MustParseAddr("127.0.0.1"), ""))
	defer l.close()
	ep := must[verbs.Endpoint](t)(soft.Resolve(t.Context(), netip.AddrPort{}, l.inner.Addr()))
	owner := newBareConn(ep)
	defer func() { must[time.Duration](t)(owner.close()) }()
	spare := must[*verbs.Region](t)(owner.register(make([]byte, 1), verbs.LocalWrite|verbs.RemoteRead))
	for _, c := range []struct {
		trial  string
		edit   func(*verbs.SendWR)
		status status
		detail string
	}{
		{"inline", func(*verbs.SendWR) {}, warning, "fetches them after the post"},
		{"inline", func(wr *verbs.SendWR) {
			if wr.Op == verbs.OpSendInline {
				wr.Buf[0]++
			}
		}, failed, "differ"},
		{"mtu", func(wr *verbs.SendWR) { wr.Buf = wr.Buf[:min(len(wr.Buf), 1024)] }, failed, "MTU 4096 to MTU 4096"},
		{"key range", func(wr *verbs.SendWR) {
			if wr.Op == verbs.OpBind {
				wr.Buf = wr.Region.Mem
			}
		}, failed, "past the range was NOT refused"},
		{"key revoked", func(wr *verbs.SendWR) {
			if wr.Op == verbs.OpInvalidate { // a READ of one byte onto itself completes in its place
				*wr = verbs.SendWR{ID: wr.ID, Signal: true, Op: verbs.OpRead, Buf: spare.Mem, Region: spare, RemoteKey: spare.RKey, RemoteAddr: verbs.Address(spare.Mem)}
			}
		}, failed, "after invalidation was NOT refused"},
	} {
		card := faulty.Wrap(soft, faulty.Devices["mlx5"])
		i := slices.IndexFunc(trials, func(tr trial) bool { return tr.name == c.trial })
		r, err := inspectorOn(&liar{card, c.edit}).try(t.Context(), trials[i], false)
		s, detail := verdict(r.subject, r.witness)
		if err != nil || s != c.status {
			t.Errorf("%s: %v, %s: %s", c.trial, err, s, detail)
		}
		expectIn(t, detail, c.detail)
	}
}

func TestAFailedCheckStopsNoOther(t *testing.T) {
	card := faulty.Wrap(softProvider(t), faulty.Devices["mlx5"])
	card.FailStep("NewWindow")
	in := inspectorOn(card)
	in.twoHosts = true
	found, m := in.run(t.Context(), "pair", "")
	for _, end := range []string{"client", "server"} {
		found.expect(t, end+" key range", failed, "allocating one failed")
		found.expect(t, end+" slow verbs", failed, "allocate a window")
		expectIn(t, m.text(), end+" register 1 MiB")
	}
	found.expect(t, "class", good, "ethtool -S")
	found.expect(t, "threshold", warning, "no body went by READ")
}

func TestALostReadIsNoRefusal(t *testing.T) {
	for _, err := range []error{workError{verbs.RetryExceeded, verbs.OpRead}, errLost, context.DeadlineExceeded} {
		if !errors.Is(judgeRefusal(err, verbs.Limits{}, ""), err) {
			t.Errorf("%v passed for a refusal", err)
		}
	}
}

func TestThreshold(t *testing.T) {
	// READ's rates are against a stream's of 2.
	for reads, want := range map[[5]float64]int{
		{3, 3, 3, 3, 3}: 64 << 10,
		{1, 1, 3, 3, 3}: 256 << 10,
		{3, 3, 1, 3, 3}: 512 << 10,
		{1, 3, 3, 3, 0}: 128 << 10,
		{3, 3, 3, 3, 1}: -1,
		{}:              0,
	} {
		var all []callRates
		for i, read := range reads {
			all = append(all, callRates{Size: comparedSizes[i], Plain: ratePair{2, read}})
		}
		if got := threshold(all, func(r callRates) ratePair { return r.Plain }); got != want {
			t.Errorf("%v: got %d, want %d", reads, got, want)
		}
	}
}
