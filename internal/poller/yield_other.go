//go:build !linux

package poller

func yieldThread() {}
