// Package compat tests the current code against the first release, which it
// builds from git history. Each is a process of its own, and each takes its turn
// as dialer and as listener, on shm or on the VM's device.
//
// Both peers are this package's test binary. The release's is built from
// peer_test.go alone, so that file may use the release's public API only.
//
// To add a case, write its two roles and list them in cases. A role that needs
// newer API goes in another file, whose init function adds it to roles with
// currentOnly set.
package compat
