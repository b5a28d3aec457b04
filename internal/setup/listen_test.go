package setup

import (
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A request is an endpoint that can only be rejected.
type request struct {
	verbs.Endpoint
	answers chan<- Refusal
}

func (request) LocalAddr() netip.AddrPort     { return netip.AddrPort{} }
func (request) RemoteAddr() netip.AddrPort    { return netip.AddrPort{} }
func (request) Port() (verbs.PortInfo, error) { return verbs.PortInfo{}, nil }
func (request) Destroy() error                { return nil }

func (r request) Reject(private []byte) error {
	h, err := parseHello(private)
	r.answers <- h.refusal
	return err
}

// A slowAcceptor judges no request until it is closed.
type slowAcceptor chan struct{}

func (slowAcceptor) Refused(netip.AddrPort, error) {}

func (a slowAcceptor) Admit(Request) (Admission, error) {
	<-a
	return Admission{}, Unknown
}

func TestRequestsBeyondTheLimitAreToldToWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		acceptor, answers := make(slowAcceptor), make(chan Refusal, maxAnswering+2)
		h := &handler{acceptor: acceptor}
		ask := func() {
			h.Request(request{answers: answers}, verbs.ConnParams{Private: announcement.encode()})
		}
		for range maxAnswering + 1 {
			ask()
		}
		if synctest.Wait(); len(answers) != 1 || <-answers != Busy {
			t.Fatal("want one answer so far, which is Busy")
		}
		close(acceptor)
		synctest.Wait()
		ask()
		for range maxAnswering + 1 {
			if why := <-answers; why != Unknown {
				t.Fatalf("a request within the limit got %v", why)
			}
		}
	})
}
