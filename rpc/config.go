package rpc

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/limits"
)

// Compression is a codec for bodies. A body, or a piece of one, that it does not
// shrink goes as it is.
type Compression uint8

const (
	// NoCompression is the default.
	NoCompression Compression = iota
	// Snappy is fast.
	Snappy
	// Zstd compresses better.
	Zstd
)

// Config holds the settings that clients and servers share. Zero means the
// default. With an invalid value, Dial, Serve and every call fail.
type Config struct {
	// MaxBodySize bounds a body or a message that this end receives. The default is 1 GiB.
	// It does not apply to one that lands in a client's own buffers.
	MaxBodySize int64

	// MaxHeaderSize bounds the method name, the metadata and the header together,
	// in what this end receives. The default is 64 KiB, and the range 1 KiB to 16 MiB.
	MaxHeaderSize int

	// StallTimeout is how long a peer may hold up a large body, by not sending it or not
	// taking it while no other moves, before it loses the connection. It also bounds the
	// handshake, how long a client may leave queued replies unread, and how long a call
	// waits under a limit while no room comes free and no body moves. It does not bound a
	// handler, or a stream that nobody reads. The default is 30 seconds.
	StallTimeout time.Duration

	// ReadThreshold is the size above which a body that this end receives is
	// pulled by RDMA READ. The default is 256 KiB. Bodies of up to 64 KiB always go
	// with their call, and a negative value turns READ off.
	ReadThreshold int64

	// TrustPeers allows READ on devices that cannot confine a key to one
	// connection, which includes all of iWARP. Any peer of the device that guesses
	// a key can then read a body in transit, and on iWARP overwrite it. Both ends
	// must set it.
	TrustPeers bool

	// Checksum guards the bodies in both directions with CRC32C, if either end sets it.
	Checksum bool

	// Interceptor and then Interceptors wrap every call and stream, the first outermost.
	Interceptor  Interceptor
	Interceptors []Interceptor

	// Logger, if not nil, is told of each connection (at level Debug), why one was refused or
	// dropped (Warn), and of a handler's panic (Error), which otherwise goes to package log.
	Logger *slog.Logger
}

// ServerConfig holds a server's settings. See [Config] for the rules.
type ServerConfig struct {
	Config

	// MaxCalls bounds the calls in flight on one connection. The client is told,
	// and makes further calls wait. The default is 1024.
	MaxCalls int

	// MaxStreams is the same for open streams, which do not count as calls. The default is 1024.
	MaxStreams int

	// MaxBytesInFlight is the memory of one connection for large requests and replies. Past it,
	// calls that need more wait; a single larger body goes alone. The default is a quarter of
	// MaxMemory, and at most 256 MiB.
	MaxBytesInFlight int64

	// MaxMemory is the memory of all connections for requests, replies and streams' messages. A
	// call waits for room for a large request, and for a reply like its method's recent ones. What
	// cannot wait and finds no room fails with [ResourceExhausted]: a small call or message, or a larger
	// reply than that. A client that holds memory while that is short has an eighth of StallTimeout.
	//
	// Until a method has answered once, only one of its calls runs for each 8 MiB, and at least 16.
	// The others wait for that answer, for an eighth of StallTimeout at most.
	//
	// The default is an eighth of what the process may use, by its control group, GOMEMLIMIT or the
	// host, and at most 1 GiB. The least is 1 MiB. One body at a time may be larger.
	MaxMemory int64

	// MaxConnections bounds the connections. A further client is refused with [Unavailable].
	// The default is no limit.
	MaxConnections int

	// Authenticate, if not nil, is asked about each connection before its first call. The values
	// of the context that it returns are in the context of every call on that connection. An error
	// refuses the connection, and reaches the client: with its own code if it has one, and else
	// with [Unauthenticated]. ctx ends after StallTimeout, and when the server is closed.
	Authenticate func(ctx context.Context, client *Peer) (context.Context, error)

	// DisableCompression refuses the codec that a client asks for.
	DisableCompression bool
}

// ClientConfig holds a client's settings. See [Config] for the rules.
type ClientConfig struct {
	Config

	// Dial makes the connections of [Dial]. The default is conn.DialContext. Bodies
	// go by READ only if it returns a *conn.Conn itself, so that READ never
	// bypasses a wrapper such as TLS.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// Compression is used in both directions, if the server agrees.
	Compression Compression

	// Credentials, of up to 32 KiB, go to the server's Authenticate once for each connection.
	// Only TLS keeps them from the network's eyes.
	Credentials Metadata

	// WaitForServer makes [Dial] return at once, and each call wait until its context ends for a
	// server that is absent, full or shutting down. A call that may have run is still never sent again.
	WaitForServer bool
}

const maxHeaderLimit = 16 << 20

func (c *Config) complete() error {
	c.MaxBodySize = cmp.Or(c.MaxBodySize, 1<<30)
	c.MaxHeaderSize = cmp.Or(c.MaxHeaderSize, 64<<10)
	c.StallTimeout = cmp.Or(c.StallTimeout, 30*time.Second)
	c.ReadThreshold = cmp.Or(c.ReadThreshold, 256<<10)
	c.Interceptor = chain(append([]Interceptor{c.Interceptor}, c.Interceptors...))
	return cmp.Or(
		inRange("MaxBodySize", c.MaxBodySize, 1, math.MaxInt64),
		inRange("MaxHeaderSize", c.MaxHeaderSize, 1<<10, maxHeaderLimit),
		inRange("StallTimeout", c.StallTimeout, time.Millisecond, 24*time.Hour),
	)
}

// defaultMemory leaves room for as much garbage again, and for what handlers hold.
func defaultMemory(process int64) int64 { return min(max(process/8, 1<<20), 1<<30) }

func completeServerConfig(given *ServerConfig) (c ServerConfig, err error) {
	if given != nil {
		c = *given
	}
	c.MaxCalls = cmp.Or(c.MaxCalls, 1024)
	c.MaxStreams = cmp.Or(c.MaxStreams, 1024)
	c.MaxMemory = cmp.Or(c.MaxMemory, defaultMemory(limits.Memory()))
	c.MaxBytesInFlight = cmp.Or(c.MaxBytesInFlight, min(c.MaxMemory/4, 256<<20))
	c.MaxConnections = cmp.Or(c.MaxConnections, math.MaxInt32)
	err = cmp.Or(c.complete(),
		inRange("MaxCalls", c.MaxCalls, 1, 1<<24), inRange("MaxStreams", c.MaxStreams, 1, 1<<24),
		inRange("MaxMemory", c.MaxMemory, 1<<20, 1<<60), inRange("MaxBytesInFlight", c.MaxBytesInFlight, 1, 1<<60),
		inRange("MaxConnections", c.MaxConnections, 1, math.MaxInt32),
	)
	return c, err
}

func completeClientConfig(given *ClientConfig) (c ClientConfig, err error) {
	if given != nil {
		c = *given
	}
	c.Credentials = maps.Clone(c.Credentials)
	err = cmp.Or(c.complete(), inRange("Compression", c.Compression, NoCompression, Zstd))
	if size := len(appendMetadata(nil, c.Credentials)); size > maxCredentials && err == nil {
		err = fmt.Errorf("rpc: invalid Credentials: they are %d bytes; use at most %d", size, maxCredentials)
	}
	return c, err
}

func inRange[T cmp.Ordered](name string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("rpc: invalid %s %v: use %v to %v, or zero for the default", name, value, least, most)
	}
	return nil
}
