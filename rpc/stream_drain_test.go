package rpc

import (
	"context"
	"errors"
	"net"
	"testing"
)

// The reply that ends the last stream also lets the client close the drained connection.
func TestLastStreamOfADrainKeepsItsStatus(t *testing.T) {
	for range 200 {
		s := NewServer(nil)
		s.HandleStream("watch", func(ctx context.Context, st *Stream) error {
			err := st.Send(nil)
			<-Draining(ctx)
			return errors.Join(Errorf(Aborted, "watch again"), err)
		})
		own, peer := net.Pipe()
		s.adopt(own)
		c, ctx := NewClient(peer, nil), patient(t)
		st, err := c.OpenStream(ctx, "watch")
		must(t, err)
		_, err = st.Recv()
		must(t, err)
		must(t, s.Shutdown(ctx))
		if _, err := st.Recv(); CodeOf(err) != Aborted {
			t.Fatalf("the stream ended with %v", err)
		}
		must(t, c.Close())
	}
}
