package verbs

import (
	"slices"
	"strings"
	"time"
)

// Options are the settings that a fabric needs. They apply to everything that one
// Provider value makes, and the zero value means the defaults.
type Options struct {
	// TrafficClass is the byte that IP calls TOS. Zero leaves the host's default.
	TrafficClass uint8
	// AckTimeout is how long a packet may go unacknowledged before it is sent again.
	AckTimeout time.Duration
	Devices    DeviceFilter
}

// A DeviceFilter is a list of device names in lower case, joined by commas. With a
// leading ^ it names the devices to leave alone, and otherwise the only ones to use.
// The empty filter allows all.
type DeviceFilter string

// Allows reports whether the named device may be opened.
func (f DeviceFilter) Allows(name string) bool {
	list, excludes := strings.CutPrefix(string(f), "^")
	return f == "" || slices.Contains(strings.Split(list, ","), strings.ToLower(name)) != excludes
}
