package faulty

import (
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An end keeps what its handlers are given.
type end struct {
	verbs.Endpoint
	verbs.QP
	events []verbs.Event
}

func (e *end) Request(ep verbs.Endpoint, _ verbs.ConnParams) { e.Endpoint = ep }
func (e *end) Event(ev verbs.Event)                          { e.events = append(e.events, ev) }
func (*end) Dropped(error)                                   {}
func (*end) Failed(error)                                    {}
func (*end) Completions()                                    {}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// greet makes the queues, sends the end's half of the handshake, and lets that arrive.
func (e *end) greet(t *testing.T, send func(verbs.ConnParams) error) {
	_, err := e.CreateCQ(4)
	must(t, err)
	e.QP, _, err = e.CreateQP(verbs.Caps{SendDepth: 2, RecvDepth: 2}, e)
	must(t, err)
	must(t, send(verbs.ConnParams{ReadDepth: 1}))
	synctest.Wait()
}

// The dialer is wrapped twice, as it is when a test adds its own faults to a model.
func TestCutReachesThePeer(t *testing.T) {
	for name, profile := range Devices {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				card, a, b := Wrap(softqp.New(), profile), new(end), new(end)
				l, err := card.Bind(netip.MustParseAddrPort("127.0.0.1:0"), false)
				must(t, err)
				must(t, l.Listen(b))
				a.Endpoint, err = Wrap(card, Profile{}).Resolve(t.Context(), netip.AddrPort{}, l.Addr())
				must(t, err)
				a.greet(t, a.Connect)
				b.greet(t, b.Accept)
				r, err := a.Device().Register(make([]byte, 2), verbs.LocalWrite)
				must(t, err)

				exchange := func(want int) {
					t.Helper()
					for _, e := range []*end{a, b} {
						must(t, e.Post([]verbs.RecvWR{{Buf: r.Mem[:1], Region: r}}, nil))
					}
					for _, e := range []*end{a, b} {
						must(t, e.Post(nil, []verbs.SendWR{{Signal: true, Buf: r.Mem[1:], Region: r}}))
					}
					for _, e := range []*end{a, b} {
						if n, _, err := e.Poll(make([]verbs.Completion, 4)); n != want || err != nil {
							t.Fatalf("polled %d completions (%v), want %d", n, err, want)
						}
					}
				}
				exchange(2)
				a.Endpoint.(*Endpoint).Cut()
				exchange(0)
				a.Disconnect()
				if synctest.Wait(); len(b.events) != 1 || b.events[0].Kind != verbs.Established {
					t.Errorf("the peer got %+v", b.events)
				}
			})
		})
	}
}
