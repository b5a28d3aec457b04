package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// A baseline is this program, built against another revision of the library.
type baseline struct {
	executable string
	catalog
}

// A catalog says what a build can run.
type catalog struct {
	Revision string
	Rows     []string
}

// revision is set by the linker in a baseline.
var revision string

func rowKey(w *workload, c *contender) string { return c.fabric + " " + w.name + " " + c.name }

func ownCatalog() catalog {
	own := catalog{Revision: revision}
	for _, w := range workloads {
		for _, c := range contenders {
			if c.usesSluice() && c.runs(w) {
				own.Rows = append(own.Rows, rowKey(w, c))
			}
		}
	}
	return own
}

// addRows puts the baseline's row after each of Sluice's, if it has one.
func (b *baseline) addRows(w *workload, field []*contender) []*contender {
	if b == nil {
		return field
	}
	var all []*contender
	for _, c := range field {
		all = append(all, c)
		if slices.Contains(b.Rows, rowKey(w, c)) {
			old := *c
			old.name, old.subject, old.current = c.name+"@"+b.Revision, false, c
			all = append(all, &old)
		}
	}
	return all
}

// profiles is empty if the folder is.
func (b *baseline) profiles(folder string) string {
	if folder == "" {
		return ""
	}
	return filepath.Join(folder, b.Revision)
}

// openBaseline takes a file that buildBaseline wrote, or a revision to build in dir.
func openBaseline(ctx context.Context, against, dir string) (*baseline, error) {
	path, err := filepath.Abs(against)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		path = filepath.Join(dir, "bench")
		if err := buildBaseline(ctx, against, path); err != nil {
			return nil, err
		}
	}
	b := &baseline{executable: path}
	request, _ := json.Marshal(childSpec{Role: roleList}) // strings and numbers cannot fail
	cmd := command(ctx, path)
	cmd.Stdin = strings.NewReader(string(request) + "\n")
	out, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(out, &b.catalog)
	}
	if err != nil {
		return nil, fmt.Errorf("-against %s is no build of this benchmark; make one with -build-only: %w", against, err)
	}
	b.Revision = cmp.Or(b.Revision, filepath.Base(path))
	return b, nil
}

// buildBaseline compiles the working tree's bench folder in the tree of a revision.
func buildBaseline(ctx context.Context, rev, executable string) error {
	if inVM() {
		return errors.New("compiling in the VM is too slow; run make bench-rdma AGAINST=" + rev)
	}
	executable, err := filepath.Abs(executable)
	if err != nil {
		return err
	}
	root, err := output(ctx, "", "git", "rev-parse", "--show-toplevel")
	if err != nil {
		return fmt.Errorf("-against needs git, and runs inside Sluice's checkout: %w", err)
	}
	commit, err := output(ctx, root, "git", "rev-parse", "--short", "--verify", "--end-of-options", rev+"^{commit}")
	if err != nil {
		return fmt.Errorf("-against %s is neither a file nor in the git history; in a shallow clone, run \"git fetch --unshallow\": %w", rev, err)
	}
	tree, err := os.MkdirTemp("", "sluice-baseline-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(tree)
	archive := filepath.Join(tree, "tree.tar")
	if _, err := output(ctx, root, "git", "archive", "-o", archive, commit, ":!bench"); err != nil {
		return err
	}
	if _, err := output(ctx, tree, "tar", "-xf", archive); err != nil {
		return err
	}
	sources := filepath.Join(tree, "bench")
	if err := os.CopyFS(sources, os.DirFS(filepath.Join(root, "bench"))); err != nil {
		return err
	}
	if err := dropNewerFiles(tree); err != nil {
		return err
	}
	// With -trimpath, the build cache serves the next run, whose folder differs.
	_, err = output(ctx, sources, "env", "GOWORK=off", "go", "build", "-mod=mod", "-trimpath", "-buildvcs=false",
		"-ldflags=-X main.revision="+commit, "-o", executable)
	if err != nil {
		return fmt.Errorf("building against %s, which must have the API that the benchmark uses: %w", commit, err)
	}
	return nil
}

// needs names, for the files that not every revision can compile, an API that they use.
var needs = map[string]string{"workload_join.go": "conn.Connections(", "contender_sluiceblocks.go": "rcqp.Transfer"}

// dropNewerFiles removes from a revision's tree the files that its library is too old for.
func dropNewerFiles(tree string) error {
	api, err := os.ReadFile(filepath.Join(tree, "api.txt"))
	for file, name := range needs {
		if err == nil && !strings.Contains(string(api), name) {
			err = os.Remove(filepath.Join(tree, "bench", file))
		}
	}
	return err
}

// output runs a command in dir. A failure carries what the command said.
func output(ctx context.Context, dir string, words ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", strings.Join(words, " "), err, strings.TrimSpace(stderr.String()))
	}
	return strings.TrimSpace(string(out)), nil
}
