package device_test

import (
	"context"
	"fmt"

	"github.com/sluice-rdma/sluice/device"
)

// The output depends on the host.
func ExampleList() {
	devices, err := device.List(context.Background())
	if err != nil {
		fmt.Println("no RDMA here:", err)
		return
	}
	for _, d := range devices {
		if d.Err != nil {
			fmt.Println(d.Err)
		}
		for _, p := range d.Ports {
			if p.Problem != nil {
				fmt.Println(p.Problem)
				continue
			}
			fmt.Printf("%s port %d: %s, MTU %d\n", d.Name, p.Number, p.LinkLayer, p.MTU)
		}
	}
}
