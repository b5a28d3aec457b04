package main

import (
	"cmp"
	"syscall"

	"golang.org/x/sys/unix"
)

// setUserTimeout is a Control hook. gRPC sets TCP_USER_TIMEOUT only on a *net.TCPConn, and without
// it a connection with unacknowledged bytes outlasts a lost peer by a quarter of an hour. An
// accepted socket inherits the option from its listener.
//
// The error must be returned: Multipath TCP refuses the option, and package net then uses plain TCP.
func setUserTimeout(_, _ string, raw syscall.RawConn) (err error) {
	controlErr := raw.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(keepaliveTimeout.Milliseconds()))
	})
	return cmp.Or(controlErr, err)
}
