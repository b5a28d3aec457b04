//go:build !linux

package main

import "syscall"

// setUserTimeout does nothing, since only Linux has TCP_USER_TIMEOUT.
func setUserTimeout(_, _ string, _ syscall.RawConn) error { return nil }
