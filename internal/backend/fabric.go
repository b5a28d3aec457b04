package backend

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	envTrafficClass = "SLUICE_RDMA_TOS"
	envDevices      = "SLUICE_RDMA_DEVICES"
	envAckTimeout   = "SLUICE_RDMA_ACK_TIMEOUT"

	minAckTimeout = time.Millisecond
	maxAckTimeout = time.Minute
)

// FabricOptions checks the fields of a Config that describe the fabric, and takes those
// that are zero from the environment.
func FabricOptions(trafficClass int, devices []string, ackTimeout time.Duration) (verbs.Options, error) {
	class, classErr := readTrafficClass(trafficClass)
	filter, filterErr := readDevices(devices)
	timeout, timeoutErr := readAckTimeout(ackTimeout)
	if err := cmp.Or(classErr, filterErr, timeoutErr); err != nil {
		return verbs.Options{}, err
	}
	return verbs.Options{TrafficClass: class, Devices: filter, AckTimeout: timeout}, nil
}

func env(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv(name))) }

func readTrafficClass(field int) (uint8, error) {
	const remedy = "give a byte from 0 to 255, which is 4 times the DSCP, such as 104 for DSCP 26"
	if field < 0 || field > math.MaxUint8 {
		return 0, fmt.Errorf("invalid TrafficClass %d: %s", field, remedy)
	}
	text := env(envTrafficClass)
	if field != 0 || text == "" {
		return uint8(field), nil
	}
	digits, hex := strings.CutPrefix(text, "0x")
	base := 10
	if hex {
		base = 16
	}
	class, err := strconv.ParseUint(digits, base, 8)
	if err != nil {
		return 0, fmt.Errorf("invalid %s %q: %s", envTrafficClass, text, remedy)
	}
	return uint8(class), nil
}

// readDevices gives equal lists equal filters, so that they share a provider.
func readDevices(field []string) (verbs.DeviceFilter, error) {
	setting, text := "Devices", strings.ToLower(strings.Join(field, ","))
	if len(field) == 0 {
		setting, text = envDevices, env(envDevices)
	}
	if len(field) == 0 && text == "" {
		return "", nil
	}
	invalid := func(problem string) error {
		return fmt.Errorf("invalid %s %q: %s; list the devices to use, as in mlx5_0,mlx5_1, or after a leading ^ those to leave alone", setting, text, problem)
	}
	list, excludes := strings.CutPrefix(strings.TrimSpace(text), "^")
	names := strings.Fields(strings.ReplaceAll(list, ",", " "))
	// "^a,b" and "^a,^b" both leave two devices alone. Of "^a,^b,c", c could mean either.
	marked := strings.Count(list, "^")
	if marked > 0 && (!excludes || marked != len(names)-1) {
		return "", invalid("it mixes devices to use with devices to leave alone")
	}
	if len(names) == 0 {
		return "", invalid("it names no device")
	}
	for i, name := range names {
		names[i] = strings.TrimPrefix(name, "^")
		if names[i] == "" || strings.ContainsAny(names[i], "^:/*=;") {
			return "", invalid(fmt.Sprintf("%q is not the name of a device, as \"rdma dev\" shows it", name))
		}
	}
	slices.Sort(names)
	filter := strings.Join(slices.Compact(names), ",")
	if excludes {
		filter = "^" + filter
	}
	return verbs.DeviceFilter(filter), nil
}

func readAckTimeout(field time.Duration) (time.Duration, error) {
	setting, text := "AckTimeout", field.String()
	if field == 0 {
		setting, text = envAckTimeout, cmp.Or(env(envAckTimeout), "0")
	}
	timeout, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || timeout != 0 && (timeout < minAckTimeout || timeout > maxAckTimeout) {
		return 0, fmt.Errorf("invalid %s %q: give a duration from %v to %v, such as 67ms, or zero for the default", setting, text, minAckTimeout, maxAckTimeout)
	}
	return timeout, nil
}

// InRange checks a setting.
func InRange(name string, value, least, most int) error {
	if value < least || value > most {
		return fmt.Errorf("invalid %s %d: use %d to %d, or zero for the default", name, value, least, most)
	}
	return nil
}
