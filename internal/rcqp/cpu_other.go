//go:build !linux

package rcqp

func yieldThread() {}

func hasCPUQuota() bool { return false }
