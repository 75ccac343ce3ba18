package main

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/sdpnet/sdpnet/cmd/internal/carried"
	"github.com/sdpnet/sdpnet/internal/config"
)

// The shim looks for the engine beside itself.
const (
	shimName   = "libsdprun.so"
	engineName = "libsdprun-engine.so"
)

const goMod = `module github.com/sdpnet/sdpnet

go 1.26.0

require (
	github.com/valyala/bytebufferpool v1.0.0
	golang.org/x/sys v0.0.0
)

replace (
	github.com/valyala/bytebufferpool => ./_others/github.com/valyala/bytebufferpool
	golang.org/x/sys => ./_others/golang.org/x/sys
)
`

// findShim returns the shim that lies beside this program, or else that in the user's
// cache, which it builds at first use.
func findShim() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	if beside := filepath.Join(filepath.Dir(self), shimName); exists(beside) {
		return beside, nil
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w; use sdprun -install", err)
	}
	version, err := digest(self)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "sdpnet", "sdprun-"+version)
	if !exists(filepath.Join(dir, shimName)) {
		fmt.Fprintln(os.Stderr, "sdprun: building its libraries, once, in", dir)
		err = build(dir)
	}
	return filepath.Join(dir, shimName), err
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

func digest(name string) (string, error) {
	f, err := os.Open(name)
	if err != nil {
		return "", err
	}
	defer f.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, f)
	return fmt.Sprintf("%.8x", sum.Sum(nil)), err
}

// install writes the libraries to dir, and a copy of this program.
func install(dir string) error {
	if err := build(dir); err != nil {
		return err
	}
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	fresh := filepath.Join(dir, ".sdprun")
	if err := os.WriteFile(fresh, self, 0o755); err != nil {
		return err
	}
	return os.Rename(fresh, filepath.Join(dir, "sdprun"))
}

// build renames each library into dir, the shim last. So several builds may run at once,
// and programs that have the old files keep them.
func build(dir string) error {
	if runtime.GOARCH != "amd64" && runtime.GOARCH != "arm64" {
		return errors.New("only amd64 and arm64 are supported")
	}
	cc := strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CC")), "cc"))
	for _, tool := range [][2]string{{"go", "Go"}, {cc[0], "a C compiler (Debian: gcc and libc6-dev)"}} {
		if _, err := exec.LookPath(tool[0]); err != nil {
			return fmt.Errorf("%s is not in PATH: install %s, or bring a folder that sdprun -install has written", tool[0], tool[1])
		}
	}
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = os.MkdirAll(dir, 0o755)
	}
	if err != nil {
		return err
	}
	work, err := os.MkdirTemp(dir, ".build")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	if err := writeSource(work); err != nil {
		return err
	}
	if err := buildShim(cc, work); err != nil {
		return fmt.Errorf("cannot build the shim, which needs the headers of glibc 2.34 or later: %w", err)
	}
	if err := buildEngine(work); err != nil {
		return fmt.Errorf("cannot build the engine: %w", err)
	}
	for _, name := range []string{engineName, shimName} {
		built := filepath.Join(work, name)
		if err := cmp.Or(os.Chmod(built, 0o755), os.Rename(built, filepath.Join(dir, name))); err != nil {
			return err
		}
	}
	return nil
}

func writeSource(dir string) error {
	others, err := carried.Dependencies()
	if err != nil {
		return err
	}
	if err := cmp.Or(os.CopyFS(dir, carried.Library()), os.CopyFS(filepath.Join(dir, "_others"), others)); err != nil {
		return err
	}
	for _, module := range []string{"github.com/valyala/bytebufferpool", "golang.org/x/sys"} {
		if err := os.WriteFile(filepath.Join(dir, "_others", module, "go.mod"), []byte("module "+module+"\ngo 1.26.0\n"), 0o666); err != nil {
			return err
		}
	}
	return os.WriteFile(filepath.Join(dir, "go.mod"), []byte(goMod), 0o666)
}

func buildShim(cc []string, work string) error {
	sources, _ := fs.Glob(carried.Library(), "internal/sdprun/shim/*.c") // the pattern is valid
	args := append(cc[1:], "-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", "-Wl,-z,now,-z,defs", "-o", shimName)
	if config.RandomMoves {
		args = append(args, "-DSDPNET_MOVES")
	}
	_, err := run(work, nil, cc[0], append(append(args, strings.Fields(os.Getenv("CFLAGS"))...), sources...)...)
	return err
}

func buildEngine(work string) error {
	env := []string{"GOFLAGS=", "GOWORK=off", "GOOS=linux", "GOARCH=" + runtime.GOARCH, "CGO_ENABLED=1"}
	goroot, err := run(work, env, "go", "env", "GOROOT")
	if err != nil {
		return err
	}
	overlay, err := writeOverlay(goroot, work)
	if err != nil {
		return err
	}
	tags := "-tags=sdprun,netgo,osusergo"
	if config.RandomMoves {
		tags += ",sdpnet_moves"
	}
	// Go allows no overlay within the module cache, where a toolchain may lie.
	env = append(env, "GOTOOLCHAIN=local", "GOROOT="+goroot, "GOMODCACHE="+filepath.Join(work, "_modules"))
	_, err = run(work, env, filepath.Join(goroot, "bin", "go"), "build", "-buildmode=c-shared", "-trimpath", "-buildvcs=false",
		"-overlay", overlay, tags, "-ldflags=-w -checklinkname=0", "-o", engineName, "./internal/sdprun/engine")
	return err
}

// run returns a command's output.
func run(dir string, env []string, program string, args ...string) (string, error) {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), os.Stderr
	out, err := cmd.Output()
	return strings.TrimSpace(string(out)), err
}
