//go:build linux

package replay

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
)

func check(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

// pair returns a connection on the model, which is tied on "sluice" and untied on "rdma".
func pair(b *testing.B, network string) (client, server net.Conn) {
	own := hostaddr.All()
	at := slices.IndexFunc(own, netip.Addr.IsGlobalUnicast)
	if at < 0 {
		b.Skip("RDMA needs an address besides loopback, even on a model")
	}
	shm, err := backend.Set{}.OpenSHM()
	check(b, err)
	cfg := conn.Config{Transports: []conn.Transport{conn.RDMA, conn.TCP}}
	backend.Inject(&cfg, backend.Set{RDMA: faulty.Wrap(shm, faulty.Profile{CopiesViews: true, InlineLimit: 220})})
	l, err := (&conn.ListenConfig{Config: cfg}).Listen(b.Context(), network, ":0")
	check(b, err)
	b.Cleanup(func() { _ = l.Close() })
	host := map[string]string{"rdma": own[at].String(), "sluice": "127.0.0.1"}[network]
	client, err = (&conn.Dialer{Config: cfg}).Dial(network, net.JoinHostPort(host, fmt.Sprint(l.Addr().(*net.TCPAddr).Port)))
	check(b, err)
	server, err = l.Accept()
	check(b, err)
	if c := client.(*conn.Conn); c.Info().Path != conn.RDMA || c.Info().Tied != (network == "sluice") {
		b.Fatal(c.Info(), c.Fallbacks())
	}
	return client, server
}

func measure(b *testing.B, echoes bool, sizes ...int) {
	for _, size := range sizes {
		for _, network := range []string{"rdma", "sluice"} {
			b.Run(fmt.Sprintf("size=%d/network=%s", size, network), func(b *testing.B) {
				client, server := pair(b, network)
				served := make(chan error, 1)
				go func() { served <- errors.Join(serve(server, size, echoes), server.Close()) }()
				buf := make([]byte, size)
				b.SetBytes(int64(size))
				for b.Loop() {
					_, err := client.Write(buf)
					if err == nil && echoes {
						_, err = io.ReadFull(client, buf)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
				check(b, errors.Join(client.Close(), <-served))
			})
		}
	}
}

func serve(c net.Conn, size int, echoes bool) (err error) {
	buf := make([]byte, size)
	for err == nil {
		_, err = io.ReadFull(c, buf)
		if err == nil && echoes {
			_, err = c.Write(buf)
		}
	}
	if err == io.EOF {
		return nil
	}
	return err
}

func BenchmarkRoundTrip(b *testing.B) { measure(b, true, 64, 4<<10) }
func BenchmarkWrites(b *testing.B)    { measure(b, false, 64, 64<<10) }
