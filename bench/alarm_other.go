//go:build !linux

package main

import "time"

// An alarm is Go's own timer, on a system without timerfd.
type alarm struct{}

func newAlarm() (*alarm, error) { return &alarm{}, nil }

func (*alarm) Close() error { return nil }

func (*alarm) sleepUntil(due time.Time) error {
	time.Sleep(time.Until(due))
	return nil
}
