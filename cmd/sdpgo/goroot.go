package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// A tree holds the files in which the second GOROOT differs from the
// toolchain's, by their slash-separated paths below it.
type tree map[string]file

// A file is a symbolic link if it has a target.
type file struct {
	text       []byte
	executable bool
	target     string
}

// unusedFor is how long a GOROOT is kept after its last use. The go command
// keeps what it has compiled for as long.
const unusedFor = 5 * 24 * time.Hour

// runGo runs a go command whose GOROOT is the toolchain's with t laid over it. That
// is kept in the build cache, or where the cache cannot take it, made for this run.
func (t tree) runGo(tc *toolchain, args []string) (status int, err error) {
	privateGo, err := t.addGo(tc)
	if err == nil {
		err = t.addLinks(tc.GOROOT)
	}
	if err != nil {
		return 0, err
	}
	all := filepath.Join(tc.GOCACHE, "sdpgo")
	if root := filepath.Join(all, t.digest()); filepath.IsAbs(root) && t.install(root) == nil {
		_ = os.Chtimes(root, time.Now(), time.Now()) // where this fails, so does removal
		removeUnused(all)
		return goIn(root, privateGo, tc, args).become()
	}
	root, err := os.MkdirTemp(tc.GOTMPDIR, "sdpgo")
	if err == nil {
		root, err = filepath.Abs(root)
	}
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(root) }()
	if err := t.install(root); err != nil {
		return 0, err
	}
	return goIn(root, privateGo, tc, args).run()
}

// addGo adds a copy of the go command, which takes the folder above its own for
// GOROOT. So no variable has to name that folder, and a test that runs "go" gets
// the plain one.
func (t tree) addGo(tc *toolchain) (name string, err error) {
	program, err := exec.LookPath(tc.command())
	if err != nil {
		return "", err
	}
	name = "sdpgo/" + filepath.Base(program)
	text, err := os.ReadFile(program)
	t[name] = file{text: text, executable: true}
	return name, err
}

// goIn returns a go command that has root for its GOROOT.
func goIn(root, privateGo string, tc *toolchain, args []string) command {
	// A switch to another toolchain would build the plain program without a word.
	env := append(environWithout("GOROOT", "GOTOOLCHAIN"), "GOTOOLCHAIN=local")
	query := exec.Command(filepath.Join(root, privateGo), "env", "GOROOT")
	query.Env = env
	if out, err := query.Output(); err == nil && strings.TrimSpace(string(out)) == root {
		return command{query.Path, args, env}
	}
	// The folder is mounted noexec, or "go env -w" has named a GOROOT.
	return command{tc.command(), args, append(env, "GOROOT="+root)}
}

// addLinks adds a link to each part of goroot that t does not replace.
func (t tree) addLinks(goroot string) error {
	folders := map[string]bool{}
	for name := range t {
		for dir := path.Dir(name); !folders[dir]; dir = path.Dir(dir) {
			folders[dir] = true
		}
	}
	for dir := range folders {
		entries, err := os.ReadDir(filepath.Join(goroot, dir))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for _, entry := range entries {
			name := path.Join(dir, entry.Name())
			if _, ours := t[name]; !ours && !folders[name] {
				t[name] = file{target: filepath.Join(goroot, name)}
			}
		}
	}
	return nil
}

// digest names the GOROOT that t makes.
func (t tree) digest() string {
	h := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(t)) {
		fmt.Fprintf(h, "%q %q %d\n", name, t[name].target, len(t[name].text))
		h.Write(t[name].text)
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:10])
}

// install makes whatever root lacks of t: everything at first, and later what a
// cleaner has deleted. Other sdpgos may be doing the same.
func (t tree) install(root string) error {
	for name, f := range t {
		name = filepath.Join(root, name)
		if info, err := os.Lstat(name); err == nil && (f.target != "" || info.Size() == int64(len(f.text))) {
			continue
		}
		if err := f.create(name); err != nil {
			return err
		}
	}
	return nil
}

// create makes f appear all at once.
func (f file) create(name string) error {
	if err := os.MkdirAll(filepath.Dir(name), 0o777); err != nil {
		return err
	}
	if f.target != "" {
		if err := os.Symlink(f.target, name); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	}
	draft, err := os.CreateTemp(filepath.Dir(name), ".draft") // the dot hides it from go
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(draft.Name()) }()
	mode := fs.FileMode(0o444)
	if f.executable {
		mode = 0o555
	}
	_, err = draft.Write(f.text)
	if err := errors.Join(err, draft.Chmod(mode), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), name)
}

// removeUnused deletes the old GOROOTs in dir. A failure costs only disk space.
func removeUnused(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > unusedFor {
			// The new name keeps a half-deleted one from being used.
			old := filepath.Join(dir, "old-"+entry.Name())
			if os.Rename(filepath.Join(dir, entry.Name()), old) == nil {
				_ = os.RemoveAll(old)
			}
		}
	}
}
