//go:build linux

package quirks

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A bareEnd is a QP that is not connected, so nothing but an event of its device can fail it.
type bareEnd struct {
	verbs.Endpoint
	qp     verbs.QP
	events chan verbs.Event
}

func (*bareEnd) Completions()           {}
func (e *bareEnd) Event(ev verbs.Event) { e.events <- ev }

func newBareEnd(t *testing.T, host string) *bareEnd {
	t.Helper()
	e := &bareEnd{events: make(chan verbs.Event, 64)}
	addr := netip.MustParseAddr(host)
	testenv.Eventually(t, func() (err error) { // a device gets its addresses in the background
		e.Endpoint, err = testenv.Current().Provider(t).Resolve(t.Context(), netip.AddrPortFrom(addr, 0), netip.AddrPortFrom(addr, 1))
		return err
	})
	_, err := e.CreateCQ(8)
	must(t, err)
	e.qp, _, err = e.CreateQP(verbs.Caps{SendDepth: 4, RecvDepth: 4}, e)
	must(t, err)
	return e
}

func (e *bareEnd) wantFatal(t *testing.T, words string) {
	t.Helper()
	select {
	case ev := <-e.events:
		if wantWords(t, ev.Err, words); ev.Kind != verbs.Fatal {
			t.Errorf("got %+v", ev)
		}
	case <-time.After(testenv.Patience):
		t.Fatal("no event came")
	}
}

func (e *bareEnd) wantNoEvent(t *testing.T) {
	t.Helper()
	if len(e.events) > 0 {
		t.Errorf("got %+v", <-e.events)
	}
}

const extraHost = "203.0.113.1"

// addDevice makes the device extra, on an interface of its own. Tests that use it are not
// parallel, since any other process would open the device too.
func addDevice(t *testing.T) {
	shell(t, "ip link add extra0 type veth peer name extra1; ip addr add "+extraHost+"/24 dev extra0; ip link set extra0 up; ip link set extra1 up;"+
		"rdma link add extra type rxe netdev extra0")
}

func removeDevice(t *testing.T) { shell(t, "rdma link delete extra; ip link del extra0") }

func TestLossOfAPortFailsItsQPsAndItsReturnIsCounted(t *testing.T) {
	if !under(t) {
		return
	}
	addDevice(t)
	defer removeDevice(t)
	e, other := newBareEnd(t, extraHost), newBareEnd(t, near)
	shell(t, "ip link set extra1 down")
	e.wantFatal(t, "port went down")
	must(t, e.Destroy())

	// The device has no QP now, as after a real loss.
	before := verbs.PortsActivated.Load()
	shell(t, "ip link set extra1 up")
	testenv.Eventually(t, func() error {
		if verbs.PortsActivated.Load() == before {
			return errors.New("the port's return was not counted")
		}
		return nil
	})
	other.wantNoEvent(t)
}

func TestLossOfAPortSparesOtherPortsAndLaterQPs(t *testing.T) {
	t.Parallel()
	if !under(t) {
		return
	}
	must(t, newBareEnd(t, near).Destroy())
	begin(t, "event-10-1")
	e := newBareEnd(t, near)
	// Events are read in turn, so the second read follows all that the first has done.
	for n := range 2 {
		begin(t, "event-10-2")
		awaitCalls(t, n+1, "event-10-2")
	}
	e.wantNoEvent(t)
	begin(t, "event-10-1")
	e.wantFatal(t, "port went down")
}
