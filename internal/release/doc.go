// Package release has the store that package atomic lacks: one that later loads may overtake. An
// atomic store waits for every store before it to leave the processor, which on a small message
// costs as much as all the rest.
package release
