// Package soak holds the test that "make soak" runs for a long time: streams,
// calls, connection churn, faults and path failures at once, on shm or on the VM's device.
package soak
