package main

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"time"
)

// The protocol: the server echoes messages until one starts with lastPing.
// Then it reads to the end of the stream, and answers with a checksum.
const (
	pingSize  = 64
	lastPing  = 1
	chunkSize = 64 << 10
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type result struct {
	roundTrip  float64 // mean, in seconds
	throughput float64 // bytes per second
	verified   int64   // bytes
}

func measure(c net.Conn) (result, error) {
	if err := c.SetDeadline(time.Now().Add(2**duration + time.Minute)); err != nil {
		return result{}, err
	}
	start := time.Now()
	pings, err := pingPong(c)
	if err != nil {
		return result{}, err
	}
	middle := time.Now()
	sent, err := upload(c)
	if err != nil {
		return result{}, err
	}
	return result{
		roundTrip:  middle.Sub(start).Seconds() / float64(pings),
		throughput: float64(sent) / time.Since(middle).Seconds(),
		verified:   pings*pingSize + sent,
	}, nil
}

// pingPong sends numbered messages, one at a time, and checks each echo.
func pingPong(c net.Conn) (pings int64, err error) {
	ping, pong := make([]byte, pingSize), make([]byte, pingSize)
	start := time.Now()
	for ping[0] != lastPing {
		// Reading the clock every time would show in so short a round trip.
		if pings%64 == 0 && time.Since(start) >= *duration {
			ping[0] = lastPing
		}
		binary.LittleEndian.PutUint64(ping[1:], uint64(pings))
		if _, err := c.Write(ping); err != nil {
			return 0, err
		}
		if _, err := io.ReadFull(c, pong); err != nil {
			return 0, err
		}
		if !bytes.Equal(ping, pong) {
			return 0, fmt.Errorf("message %d came back changed", pings)
		}
		pings++
	}
	return pings, nil
}

// upload streams numbered chunks, and compares checksums with the server.
func upload(c net.Conn) (sent int64, err error) {
	chunk := make([]byte, chunkSize)
	rand.Read(chunk)
	sum := crc32.New(castagnoli)
	for start := time.Now(); sent == 0 || time.Since(start) < *duration; sent += chunkSize {
		binary.LittleEndian.PutUint64(chunk, uint64(sent))
		sum.Write(chunk)
		if _, err := c.Write(chunk); err != nil {
			return 0, err
		}
	}
	// Half-close works as on TCP: the server reads io.EOF, and can still answer.
	if err := c.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
		return 0, err
	}
	answer, err := io.ReadAll(c)
	if err != nil {
		return 0, err
	}
	if want := sum.Sum(nil); !bytes.Equal(answer, want) {
		return 0, fmt.Errorf("sent bytes with checksum %x, but the server got %x", want, answer)
	}
	return sent, nil
}
