// Package prefetch has the processor fetch cache lines while the program goes on. It changes no
// memory, and does nothing but on amd64, where its gain has been measured.
package prefetch
