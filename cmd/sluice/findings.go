package main

import (
	"fmt"
	"slices"
	"strings"
)

type status string

const (
	good    status = "ok"
	warning status = "warn"
	failed  status = "fail"
)

type check struct {
	Name   string `json:"name"`
	Status status `json:"status"`
	Detail string `json:"detail"`
}

type findings []check

func (f *findings) add(name string, s status, format string, args ...any) {
	*f = append(*f, check{name, s, fmt.Sprintf(format, args...)})
}

func (f findings) passed() bool {
	return !slices.ContainsFunc(f, func(c check) bool { return c.Status == failed })
}

// text gives the cause of a run of equal failures once.
func (f findings) text() string {
	var b strings.Builder
	for i, c := range f {
		if i > 0 && c.Status == failed && c.Detail == f[i-1].Detail {
			c.Detail = "as above"
		}
		b.WriteString(printable(fmt.Sprintf("%-4s  %-20s %s", c.Status, c.Name, strings.ReplaceAll(c.Detail, "\n", "; "))) + "\n")
	}
	return b.String()
}
