package backend

import (
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestFabricOptionsFromTheEnvironment(t *testing.T) {
	for _, name := range []string{envTrafficClass, envDevices, envAckTimeout} {
		t.Setenv(name, " ")
	}
	for name, values := range map[string]map[string]verbs.Options{
		envTrafficClass: {"": {}, " 104 ": {TrafficClass: 104}, "0104": {TrafficClass: 104}, "0X6A": {TrafficClass: 106}},
		envAckTimeout:   {"0": {}, " 67 MS": {AckTimeout: 67 * time.Millisecond}},
		envDevices: {
			"B, a  b": {Devices: "a,b"}, " ^ b,a": {Devices: "^a,b"}, "^b,^a": {Devices: "^a,b"},
		},
	} {
		for value, want := range values {
			t.Run(name+"="+value, func(t *testing.T) {
				t.Setenv(name, value)
				got, err := FabricOptions(0, nil, 0)
				if got != want || err != nil {
					t.Errorf("got %+v, %v; want %+v", got, err, want)
				}
			})
		}
	}
	for name, values := range map[string][]string{
		envTrafficClass: {"256", "-1", "af31", "0x"},
		envAckTimeout:   {"14", "-1s", "1us", "1h"},
		envDevices:      {"a,^b", "^a,^b,c", "^", ",", "^^a", "mlx5_0:1", "mlx5_*"},
	} {
		for _, value := range values {
			t.Run(name+"="+value, func(t *testing.T) {
				t.Setenv(name, value)
				_, err := FabricOptions(0, nil, 0)
				if err == nil || !strings.Contains(err.Error(), name) {
					t.Errorf("got %v, want an error that names the variable", err)
				}
			})
		}
	}
}

func TestFabricFieldsComeFirst(t *testing.T) {
	for _, name := range []string{envTrafficClass, envDevices, envAckTimeout} {
		t.Setenv(name, "^")
	}
	got, err := FabricOptions(104, []string{"^B", "a"}, time.Second)
	want := verbs.Options{TrafficClass: 104, Devices: "^a,b", AckTimeout: time.Second}
	if got != want || err != nil {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}
