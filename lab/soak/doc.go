// Package soak holds the test that "make soak" runs for a long time: streams,
// calls, connection churn and faults at once, on shm or on the VM's device.
package soak
