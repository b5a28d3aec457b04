package rpc

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"
	"time"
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

// An Interceptor wraps every call of either form. It calls next, at most once and
// before it returns, or else fails the call with its own error.
type Interceptor func(ctx context.Context, method string, next func(context.Context) error) error

// Config holds the settings that clients and servers share. Zero means the
// default. With an invalid value, Dial, Serve and every call fail.
type Config struct {
	// MaxBodySize bounds a body that this end receives. The default is 1 GiB.
	// It does not apply to a reply that lands in the caller's own buffers.
	MaxBodySize int64

	// MaxHeaderSize bounds the method name, the metadata and the header together,
	// in what this end receives. The default is 64 KiB, and the range 1 KiB to 16 MiB.
	MaxHeaderSize int

	// StallTimeout is how long a peer may hold up a large body, by not sending it,
	// not pulling it or not releasing it, before it loses the connection. It also
	// bounds the handshake, and how long a client may leave a backlog of replies
	// unread. Sending and pulling are judged by whether any body moves on the
	// connection, which can take twice as long to notice. The default is 30 seconds.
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

	Interceptor Interceptor
}

// ServerConfig holds a server's settings. See [Config] for the rules.
type ServerConfig struct {
	Config

	// MaxCalls bounds the calls in flight on one connection. The client is told,
	// and makes further calls wait. The default is 1024.
	MaxCalls int

	// MaxBytesInFlight bounds each of three things on one connection: the bytes that
	// came with its calls, its large plain requests, and its unpulled replies. Past
	// it, further calls wait; a single larger body goes alone. The default is 256 MiB.
	MaxBytesInFlight int64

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
}

const maxHeaderLimit = 16 << 20

func (c *Config) complete() error {
	c.MaxBodySize = cmp.Or(c.MaxBodySize, 1<<30)
	c.MaxHeaderSize = cmp.Or(c.MaxHeaderSize, 64<<10)
	c.StallTimeout = cmp.Or(c.StallTimeout, 30*time.Second)
	c.ReadThreshold = cmp.Or(c.ReadThreshold, 256<<10)
	return cmp.Or(
		inRange("MaxBodySize", c.MaxBodySize, 1, math.MaxInt64),
		inRange("MaxHeaderSize", c.MaxHeaderSize, 1<<10, maxHeaderLimit),
		inRange("StallTimeout", c.StallTimeout, time.Millisecond, 24*time.Hour),
	)
}

func completeServerConfig(given *ServerConfig) (c ServerConfig, err error) {
	if given != nil {
		c = *given
	}
	c.MaxCalls = cmp.Or(c.MaxCalls, 1024)
	c.MaxBytesInFlight = cmp.Or(c.MaxBytesInFlight, 256<<20)
	err = cmp.Or(c.complete(), inRange("MaxCalls", c.MaxCalls, 1, 1<<24), inRange("MaxBytesInFlight", c.MaxBytesInFlight, 1, 1<<60))
	return c, err
}

func completeClientConfig(given *ClientConfig) (c ClientConfig, err error) {
	if given != nil {
		c = *given
	}
	err = cmp.Or(c.complete(), inRange("Compression", c.Compression, NoCompression, Zstd))
	return c, err
}

func inRange[T cmp.Ordered](name string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("rpc: invalid %s %v: use %v to %v, or zero for the default", name, value, least, most)
	}
	return nil
}
