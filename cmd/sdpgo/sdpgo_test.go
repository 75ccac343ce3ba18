package main

import (
	"bytes"
	"go/build"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Programs are built and run in test/sdpgo.

func TestHooksKeepLineNumbers(t *testing.T) {
	files := tree{}
	require.NoError(t, files.addNet(build.Default.GOROOT, ""))
	changed := 0
	for name, f := range files {
		if filepath.Base(name) == "sdpgo.go" {
			continue
		}
		original, err := os.ReadFile(filepath.Join(build.Default.GOROOT, "src/net", filepath.Base(name)))
		require.NoError(t, err)
		before, after := strings.Split(string(original), "\n"), strings.Split(string(f.text), "\n")
		require.Len(t, after, len(before), name)
		for i := range before {
			if after[i] != before[i] && !strings.HasPrefix(before[i], "//go:build") {
				assert.Regexp(t, "sdpgo|plain_", after[i], name)
				changed++
			}
		}
	}
	assert.Greater(t, changed, len(wrapped))
}

func TestUnknownSourceIsRefused(t *testing.T) {
	for name, c := range map[string]struct{ added, removed, want string }{
		"a new method":     {added: "func (fd *netFD) f() { fd.pfd.ReadMany() }", want: "new.go:2:24 uses the socket"},
		"a new lender":     {added: "func f(fd *netFD) { poll.Tee(&fd.pfd) }", want: "new.go:2:31 uses the socket"},
		"a missing target": {removed: "func fileListener(", want: "are needed"},
	} {
		t.Run(name, func(t *testing.T) {
			goroot := t.TempDir()
			dir := filepath.Join(goroot, "src/net")
			require.NoError(t, os.MkdirAll(dir, 0o777))
			names, err := filepath.Glob(filepath.Join(build.Default.GOROOT, "src/net/*.go"))
			require.NoError(t, err)
			for _, name := range names {
				text, err := os.ReadFile(name)
				require.NoError(t, err)
				if c.removed != "" {
					text = bytes.ReplaceAll(text, []byte(c.removed), []byte("func other("))
				}
				require.NoError(t, os.WriteFile(filepath.Join(dir, filepath.Base(name)), text, 0o666))
			}
			require.NoError(t, os.WriteFile(filepath.Join(dir, "new.go"), []byte("package net\n"+c.added), 0o666))
			assert.ErrorContains(t, tree{}.addNet(goroot, ""), c.want)
		})
	}
}

func TestReleases(t *testing.T) {
	for _, known := range []string{"go1.26.0", "go1.27.5", "go1.26.8-X:nodwarf5", "go1.26.1 (Red Hat 1.26.1-1)"} {
		assert.NoError(t, (&toolchain{GOVERSION: known}).checkRelease())
	}
	for _, unknown := range []string{"go1.25.9", "go1.99.0", "go1.99-devel_0123abc", "devel go1.26-0123abc", ""} {
		assert.ErrorContains(t, (&toolchain{GOVERSION: unknown}).checkRelease(), "not of "+unknown)
	}
}

func TestDirFlag(t *testing.T) {
	for args, want := range map[string]string{
		"-C dir build .":    "dir: build .",
		"build -C dir .":    "dir: build .",
		"test --C=dir ./..": "dir: test ./..",
		"run . -C dir":      ": run . -C dir",
		"build -C":          ": build -C",
	} {
		dir, rest := cutDirFlag(strings.Fields(args))
		assert.Equal(t, want, dir+": "+strings.Join(rest, " "))
	}
}

func TestOnlyUnusedGOROOTsAreRemoved(t *testing.T) {
	goroot, cache := t.TempDir(), t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(goroot, "src/unsafe"), os.DirFS(filepath.Join(build.Default.GOROOT, "src/unsafe"))))
	files := tree{"src/net/net.go": {text: []byte("package net")}}
	require.NoError(t, files.addLinks(goroot))
	for _, name := range []string{"old", "new", "new"} { // the second time, as if it lost a race
		require.NoError(t, files.install(filepath.Join(cache, name)))
	}
	then := time.Now().Add(-2 * unusedFor)
	require.NoError(t, os.Chtimes(filepath.Join(cache, "old"), then, then))

	removeUnused(cache)
	left, err := filepath.Glob(filepath.Join(cache, "*"))
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Join(cache, "new")}, left)
	assert.FileExists(t, filepath.Join(cache, "new/src/unsafe/unsafe.go"), "the toolchain's files stay")
}
