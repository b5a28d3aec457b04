package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

const swapPackage = "github.com/sluice-rdma/sluice/lab/nethttp/testdata/swap"

var (
	packageClause = regexp.MustCompile(`(?m)^package \w+`)
	// makers are the ways to get a connection.
	makers = regexp.MustCompile(`\bnet\.(Listen\(|FileListener\(|Dial\(|DialTCP\(|Dialer\b)`)
	// socketTypes become interfaces, in the tests alone.
	socketTypes = regexp.MustCompile(`\*net\.(TCPConn|TCPListener)\b`)
)

// swapped returns a source file with Sluice in the place of package net, or "" if it has
// nothing to swap. Its lines keep their numbers.
func swapped(source string, isTest bool) string {
	lines, changed := strings.Split(source, "\n"), false
	for i, line := range lines {
		if strings.HasPrefix(strings.TrimSpace(line), "//") {
			continue
		}
		lines[i] = makers.ReplaceAllString(line, "swap.$1")
		if isTest {
			lines[i] = socketTypes.ReplaceAllString(lines[i], "swap.$1")
		}
		changed = changed || lines[i] != line
	}
	if !changed {
		return ""
	}
	source = strings.Join(lines, "\n")
	at := packageClause.FindStringIndex(source)[1]
	return source[:at] + "; import " + strconv.Quote(swapPackage) + source[at:] + "\nvar _, _ = net.IPv4len, swap.Dial\n"
}

// writeOverlay fills dir with the swapped files of the packages, and returns the file for -overlay.
func writeOverlay(goroot, dir string) (string, error) {
	replace := map[string]string{}
	for _, pkg := range packages {
		before := len(replace)
		files, _ := filepath.Glob(filepath.Join(goroot, "src", pkg, "*.go")) // the pattern is sound
		for _, file := range files {
			source, err := os.ReadFile(file)
			if err != nil {
				return "", err
			}
			text := swapped(string(source), strings.HasSuffix(file, "_test.go"))
			if text == "" {
				continue
			}
			replace[file] = filepath.Join(dir, fmt.Sprint(len(replace), "-", filepath.Base(file)))
			if err := os.WriteFile(replace[file], []byte(text), 0o600); err != nil {
				return "", err
			}
		}
		if len(replace) == before {
			return "", fmt.Errorf("found nothing to swap in %s under %s; install Go with its tests", pkg, goroot)
		}
	}
	name := filepath.Join(dir, "overlay.json")
	data, _ := json.Marshal(map[string]any{"Replace": replace}) // strings cannot fail
	return name, os.WriteFile(name, data, 0o600)
}
