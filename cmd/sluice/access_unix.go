//go:build unix

package main

import "syscall"

// mayUse says why this user cannot read and write a file, or returns nil.
func mayUse(name string) error {
	const readWrite = 6
	return syscall.Access(name, readWrite)
}
