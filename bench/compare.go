package main

import (
	"fmt"
	"math"
	"slices"
)

const comparisonLegend = `Against: how many times better this build is, as the median of the rounds' own ratios. The noise is in
brackets: a 95% confidence interval, or the range if there are under 6 rounds, which allow no verdict.
`

// A comparison is a ratio of two costs, with its noise. Above 1 is better.
type comparison struct {
	ratio, low, high float64
	// confident says that low and high are a 95% confidence interval, and not merely the range.
	confident bool
}

// compare pairs the rounds, so that the machine's drift between them cancels. The
// interval is the sign test's, which holds however the noise is distributed.
func compare(costs, referenceCosts []float64) comparison {
	ratios := make([]float64, len(costs))
	for i, cost := range costs {
		ratios[i] = 1 // also for two costs of zero
		if cost != referenceCosts[i] {
			ratios[i] = referenceCosts[i] / cost
		}
	}
	slices.Sort(ratios)
	n := len(ratios)
	// Of two middle ratios, only the geometric mean treats both builds alike.
	middle := math.Sqrt(ratios[(n-1)/2] * ratios[n/2])
	rank := intervalRank(n)
	trim := max(rank-1, 0)
	return comparison{middle, ratios[trim], ratios[n-1-trim], rank > 0}
}

// intervalRank returns the largest k for which the k'th smallest and the k'th
// largest of n values enclose the true median 95 times in 100, or else zero.
func intervalRank(n int) int {
	logP, tail := -float64(n)*math.Ln2, 0.0 // of the binomial distribution
	for k := 0; ; k++ {
		tail += math.Exp(logP)
		if tail > 0.025 {
			return k
		}
		logP += math.Log(float64(n-k) / float64(k+1))
	}
}

func (c comparison) figures() string {
	return fmt.Sprintf("%.2fx [%.2f .. %.2f]", c.ratio, c.low, c.high)
}

func (c comparison) String() string {
	text := c.figures()
	switch {
	case !c.confident:
		return text
	case c.low > 1:
		return text + " better"
	case c.high < 1:
		return text + " WORSE"
	}
	return text + " within noise"
}
