package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// printable makes text that may have come from a peer safe for a terminal.
func printable(text string) string {
	return strings.Map(func(char rune) rune {
		if !strconv.IsPrint(char) {
			return '?'
		}
		return char
	}, text)
}

// fact is a line with a name and a value.
func fact(name, value string) string {
	return printable(fmt.Sprintf("%-9s %s", name, value)) + "\n"
}

// caveat says that figures are not a card's, or is empty if they are, or are TCP's.
func caveat(transport, device string) string {
	switch {
	case device == software.String():
		return "At least one end is software RDMA. These figures say nothing about an RDMA card.\n"
	case device == unknown.String():
		return "The device of one end was not identified, and may be software RDMA.\n"
	case transport == "shm":
		return "shm is shared memory within one host. Its figures say nothing about an RDMA card.\n"
	}
	return ""
}

func (m *measurements) text() string {
	if len(m.Timings)+len(m.Calls) == 0 {
		return ""
	}
	var b strings.Builder
	fmt.Fprintf(&b, "\n%-32s %8s %10s %10s\n", "slow verbs, "+m.Name, "samples", "p50 us", "max us")
	for _, t := range m.Timings {
		fmt.Fprintf(&b, "%-32s %8d %10.1f %10.1f\n", printable(strings.TrimSpace(t.End+" "+t.Verb)), t.Samples, float64(t.P50)/1e3, float64(t.Max)/1e3)
	}
	rate := func(bytesPerSecond float64) string {
		if bytesPerSecond == 0 {
			return "no memory"
		}
		return fmt.Sprintf("%.1f", bytesPerSecond/1e6)
	}
	const row = "%-12s %14s %14s %14s %14s\n"
	if len(m.Calls) > 0 {
		fmt.Fprintf(&b, "\n"+row, "calls, MB/s", "plain stream", "plain READ", "buffer stream", "buffer READ")
	}
	for _, r := range m.Calls {
		fmt.Fprintf(&b, row, sizeName(r.Size), rate(r.Plain.Stream), rate(r.Plain.Read), rate(r.Buffer.Stream), rate(r.Buffer.Read))
	}
	return b.String() + caveat("rdma", m.Device)
}

// A reportFile is the Markdown to attach to a bug. The methods of a nil one do nothing.
type reportFile struct {
	file *os.File
	text strings.Builder
}

// createReport returns nil for an empty name. It comes before the checks, so that a
// wrong name fails at once.
func createReport(name, command string) (*reportFile, error) {
	if name == "" {
		return nil, nil
	}
	file, err := os.Create(name)
	if err != nil {
		return nil, fmt.Errorf("cannot write the report: %w", err)
	}
	r := &reportFile{file: file}
	fmt.Fprintf(&r.text, "# Sluice report\n\nMade by `sluice %s` on %s.\n", command, time.Now().UTC().Format("2006-01-02 at 15:04 UTC"))
	return r, nil
}

// section indents body, which Markdown then shows as it is, whatever it holds.
func (r *reportFile) section(title, body string) {
	if r == nil || body == "" {
		return
	}
	fmt.Fprintf(&r.text, "\n## %s\n\n", title)
	for line := range strings.Lines(body) {
		r.text.WriteString(strings.TrimRight("    "+line, " \n") + "\n")
	}
}

func (r *reportFile) finish(con console) error {
	if r == nil {
		return nil
	}
	_, err := r.file.WriteString(r.text.String())
	if err := errors.Join(err, r.file.Close()); err != nil {
		return fmt.Errorf("cannot write the report: %w", err)
	}
	fmt.Fprintf(con.log, "the report is in %s\n", r.file.Name())
	return nil
}
