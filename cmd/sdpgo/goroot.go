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
type tree map[string][]byte

const (
	// privateGo is a copy of the go command, which takes the folder above its
	// own for GOROOT. So no variable has to name that folder, and a test that
	// runs "go" gets the plain one.
	privateGo = "sdpgo/go"

	// unusedFor is how long a GOROOT is kept after its last use. The go command
	// keeps what it has compiled for as long.
	unusedFor = 5 * 24 * time.Hour
)

// makeGOROOT returns a go command whose GOROOT is the toolchain's with files
// laid over it, and the environment in which to run it.
func makeGOROOT(tc *toolchain, files tree) (program string, env []string, err error) {
	if !filepath.IsAbs(tc.GOCACHE) {
		return "", nil, errors.New("go has no build cache: set GOCACHE")
	}
	command, err := exec.LookPath(tc.command())
	if err != nil {
		return "", nil, err
	}
	if files[privateGo+filepath.Ext(command)], err = os.ReadFile(command); err != nil {
		return "", nil, err
	}
	all := filepath.Join(tc.GOCACHE, "sdpgo")
	root := filepath.Join(all, files.digest(tc.GOROOT))
	if now := time.Now(); os.Chtimes(root, now, now) != nil {
		if err := files.install(root, tc.GOROOT); err != nil {
			return "", nil, err
		}
		removeUnused(all)
	}

	// A switch to another toolchain would build the plain program without a word.
	env = slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "GOROOT=") || strings.HasPrefix(v, "GOTOOLCHAIN=")
	})
	env = append(env, "GOTOOLCHAIN=local")
	program = filepath.Join(root, privateGo)
	query := exec.Command(program, "env", "GOROOT")
	query.Env = env
	out, err := query.Output()
	if err != nil {
		return "", nil, fmt.Errorf("%s env: %w", program, err)
	}
	if strings.TrimSpace(string(out)) != root {
		env = append(env, "GOROOT="+root) // to overrule "go env -w"
	}
	return program, env, nil
}

// digest names the GOROOT that t makes of goroot.
func (t tree) digest(goroot string) string {
	h := sha256.New()
	fmt.Fprintf(h, "%q\n", goroot)
	for _, name := range slices.Sorted(maps.Keys(t)) {
		fmt.Fprintf(h, "%q %d\n", name, len(t[name]))
		h.Write(t[name])
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:10])
}

// install makes root, all at once, from t and from links to the rest of goroot.
func (t tree) install(root, goroot string) error {
	if err := os.MkdirAll(filepath.Dir(root), 0o777); err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(root), "new-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }() // removeUnused will try again

	draft := filepath.Join(work, "goroot")
	folders := map[string]bool{}
	for name, content := range t {
		for dir := path.Dir(name); !folders[dir]; dir = path.Dir(dir) {
			folders[dir] = true
		}
		mode := fs.FileMode(0o444)
		if strings.HasPrefix(name, privateGo) {
			mode = 0o555
		}
		file := filepath.Join(draft, name)
		if err := os.MkdirAll(filepath.Dir(file), 0o777); err != nil {
			return err
		}
		if err := os.WriteFile(file, content, mode); err != nil {
			return err
		}
	}
	for dir := range folders {
		entries, err := os.ReadDir(filepath.Join(goroot, dir))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for _, entry := range entries {
			name := path.Join(dir, entry.Name())
			if _, ours := t[name]; ours || folders[name] {
				continue
			}
			if err := os.Symlink(filepath.Join(goroot, name), filepath.Join(draft, name)); err != nil {
				return err
			}
		}
	}
	if err := os.Rename(draft, root); !errors.Is(err, fs.ErrExist) { // another sdpgo may have been faster
		return err
	}
	return nil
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
