package main

import (
	"fmt"
	"strings"
)

// kindThreshold is an echo call that Sluice runs against itself, pulled by READ
// and streamed. The size at which READ starts to win is the best ReadThreshold.
const kindThreshold kind = "threshold"

func init() {
	for _, form := range []string{"plain", "buffer"} {
		for _, size := range []int{128 << 10, 256 << 10, 512 << 10, 1 << 20, 4 << 20} {
			n, unit := size>>10, "K"
			if size >= 1<<20 {
				n, unit = size>>20, "M"
			}
			workloads = append(workloads, &workload{
				name:  fmt.Sprintf("threshold-%s-%d%s", form, n, strings.ToLower(unit)),
				title: fmt.Sprintf("%d %siB echo calls in the %s form, 1 caller", n, unit, form),
				kind:  kindThreshold, size: size, figure: latency, optional: true,
				calls: callWorkload{callers: 1, buffers: form == "buffer"},
			})
		}
	}
}
