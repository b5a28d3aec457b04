package conn

import "strconv"

// A Transport is what carries a connection's bytes.
type Transport uint8

const (
	// TCP is the socket that every connection has.
	TCP Transport = iota + 1
	// SHM is shared memory between processes in one network namespace of a Linux host.
	SHM
	// RDMA is a reliable-connected queue pair on InfiniBand, RoCE or iWARP.
	RDMA
)

// String returns "tcp", "shm" or "rdma".
func (t Transport) String() string {
	switch t {
	case TCP:
		return "tcp"
	case SHM:
		return "shm"
	case RDMA:
		return "rdma"
	}
	return "Transport(" + strconv.Itoa(int(t)) + ")"
}

// transports is a set.
type transports uint8

const anyTransport transports = 1<<TCP | 1<<SHM | 1<<RDMA

func only(t Transport) transports { return 1 << t }

func (s transports) has(t Transport) bool { return s&only(t) != 0 }
