package main

import (
	"net"
	"os"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

// userTimeout finds this process's socket between two ports, since a connection on a fast path
// does not hand it out.
func userTimeout(t *testing.T, local, remote net.Addr) int {
	is := func(addr net.Addr, name func(int) (unix.Sockaddr, error), fd int) bool {
		sa, _ := name(fd)
		in, ok := sa.(*unix.SockaddrInet4)
		return ok && in.Port == addr.(*net.TCPAddr).Port
	}
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, _ := strconv.Atoi(entry.Name()); is(local, unix.Getsockname, fd) && is(remote, unix.Getpeername, fd) {
			ms, err := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT)
			if err != nil {
				t.Fatal(err)
			}
			return ms
		}
	}
	t.Fatalf("no socket leads from %v to %v (%v)", local, remote, err)
	return 0
}

func TestBothEndsHaveTheUserTimeout(t *testing.T) {
	network, host, _ := testSite(t)
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	addr, stop, err := serve(server, network, host)
	if err != nil {
		t.Fatal(err)
	}
	defer stop() //nolint:errcheck // other tests check it
	dialled := make(chan net.Conn, 8)
	cc, err := newClient(network, addr, func(c net.Conn) { dialled <- c })
	if err != nil {
		t.Fatal(err)
	}
	defer cc.Close()
	if _, err := healthpb.NewHealthClient(cc).Check(t.Context(), &healthpb.HealthCheckRequest{}); err != nil {
		t.Fatal(err)
	}
	c := <-dialled
	if client, server := userTimeout(t, c.LocalAddr(), c.RemoteAddr()), userTimeout(t, c.RemoteAddr(), c.LocalAddr()); client != 20000 || server != 20000 {
		t.Errorf("the client has %d ms and the server %d, want gRPC's 20 s", client, server)
	}
}
