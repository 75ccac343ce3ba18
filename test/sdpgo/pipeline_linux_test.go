package sdpgo

import (
	"debug/buildinfo"
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

const module = "github.com/sdpnet/sdpnet"

// shims returns settings of PATH that each begin with one way to name sdpgo "go".
func shims(t *testing.T) map[string]string {
	paths := map[string]string{}
	for kind, create := range map[string]func(name string) error{
		"link": func(name string) error { return os.Symlink(sdpgo(t), name) },
		"copy": func(name string) error { return exec.Command("cp", sdpgo(t), name).Run() },
		"script": func(name string) error {
			return os.WriteFile(name, fmt.Appendf(nil, "#!/bin/sh\nexec %q \"$@\"\n", sdpgo(t)), 0o777)
		},
	} {
		dir := t.TempDir()
		require.NoError(t, create(filepath.Join(dir, "go")))
		paths[kind] = "PATH=" + dir + ":" + os.Getenv("PATH")
	}
	return paths
}

// goOnPath runs the first go that the environment's PATH has.
func goOnPath(args ...string) []string { return append([]string{"env", "go"}, args...) }

func TestOtherCommandsGoToTheRealGo(t *testing.T) {
	dir := folderOf(t, fstest.MapFS{
		"go.mod": text("module example.test/flawed\n\ngo 1.22\n"),
		"a.go":   text("package flawed\n\nfunc f(x int) { x = x }\n"),
	})
	outcome := func(env []string, args ...string) string {
		cmd := command(dir, env, args...)
		var stdout, stderr strings.Builder
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		err := cmd.Run()
		return fmt.Sprintf("%v\nstdout: %s\nstderr: %s", err, &stdout, &stderr)
	}
	require.Contains(t, outcome(nil, "go", "vet"), "self-assignment")
	paths := shims(t)
	for _, line := range []string{"version", "env GOROOT GOTOOLCHAIN", "list -deps net", "vet", "help build", "-C . mod tidy -diff", "nonsense"} {
		args := strings.Fields(line)
		want := outcome(nil, goOnPath(args...)...)
		assert.Equal(t, want, outcome(nil, append([]string{sdpgo(t)}, args...)...), line)
		for kind, path := range paths {
			assert.Equal(t, want, outcome([]string{path}, goOnPath(args...)...), "%s, through a %s", line, kind)
		}
	}
	assert.Contains(t, outcome([]string{"PATH="}, sdpgo(t), "version"), "the real go command is not on PATH")
}

func TestInstallByVersionThroughAShim(t *testing.T) {
	proxy, gobin := t.TempDir(), t.TempDir()
	publish(t, proxy, "example.test/probe", probeModule(t, nil))
	env := []string{
		shims(t)["link"], "GOPROXY=file://" + proxy, "GOSUMDB=off", "GOBIN=" + gobin, "GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw",
	}
	run(t, "/", env, goOnPath("install", "example.test/probe@v1.0.0")...)
	dialing(filepath.Join(gobin, "probe")).requireFast(t)
}

func TestMakefile(t *testing.T) {
	dir := folderOf(t, probeModule(t, fstest.MapFS{"Makefile": text(`GO ?= go
OUT := bin/$(shell $(GO) env GOOS)/$(notdir $(shell $(GO) list -m))

$(OUT): main.go
	$(GO) version
	$(GO) mod download
	$(GO) vet ./...
	$(GO) test ./...
	$(GO) build -ldflags '-s -w' -o $@ .
`)}))
	run(t, dir, nil, testenv.Program(t, "make"), "GO="+sdpgo(t))
	dialing(filepath.Join(dir, "bin/linux/probe")).requireFast(t)
}

// modulesOf returns the dependencies that a program's build info names.
func modulesOf(t *testing.T, program string) (modules []debug.Module) {
	info, err := buildinfo.ReadFile(program)
	require.NoError(t, err)
	for _, m := range info.Deps {
		modules = append(modules, *m)
	}
	return modules
}

func TestBuildInfoNamesTheLibrary(t *testing.T) {
	dir := folderOf(t, probeModule(t, fstest.MapFS{
		"go.mod":        text("module example.test/probe\n\ngo 1.22\nrequire golang.org/x/sys v0.1.0\nreplace golang.org/x/sys => ./sys\n"),
		"uses.go":       text("package main\n\nimport _ \"golang.org/x/sys/unix\"\n"),
		"sys/go.mod":    text("module golang.org/x/sys\n"),
		"sys/unix/a.go": text("package unix\n"),
		"quiet/main.go": text("package main\n\nfunc main() {}\n"),
	}))
	run(t, dir, nil, sdpgo(t), "build", "-toolexec=env", "-o", "bin/", "./...")
	self, err := buildinfo.ReadFile(sdpgo(t))
	require.NoError(t, err)
	own := debug.Module{Path: "golang.org/x/sys", Version: "v0.1.0", Replace: &debug.Module{Path: "./sys", Version: "(devel)"}}
	assert.ElementsMatch(t, append(modulesOf(t, sdpgo(t)), self.Main, own), modulesOf(t, filepath.Join(dir, "bin/probe")))
	assert.Contains(t, run(t, dir, nil, "go", "version", "-m", "bin/probe"), "\tdep\t"+module+"\t"+self.Main.Version)
	assert.Empty(t, modulesOf(t, filepath.Join(dir, "bin/quiet")), "a program without package net has no sdpnet")
}

// linking says whether a program needs a dynamic loader, and whether it has the C code of RDMA.
func linking(t *testing.T, program string) (dynamic, rdma bool) {
	f, err := elf.Open(program)
	require.NoError(t, err)
	defer func() { _ = f.Close() }()
	symbols, err := f.Symbols()
	require.NoError(t, err)
	return slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }),
		slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == "sdpgo_post" })
}

func TestProgramLinksAsWithGo(t *testing.T) {
	needSlowTests(t)
	if strings.TrimSpace(run(t, ".", nil, "go", "env", "CGO_ENABLED")) != "1" {
		testenv.Missing(t, "needs cgo")
	}
	dir := folderOf(t, probeModule(t, fstest.MapFS{"user.go": text("package main\n\nimport _ \"os/user\"\n")}))
	for name, c := range map[string]struct {
		env, flags    []string
		dynamic, rdma bool
	}{
		"by default":             {dynamic: true, rdma: true},
		"netgo and osusergo":     {flags: []string{"-tags", "netgo,osusergo"}},
		"the same in GOFLAGS":    {env: []string{"GOFLAGS=-tags=netgo,osusergo"}},
		"netgo, with C for user": {flags: []string{"-tags=netgo"}, dynamic: true, rdma: true},
		"static C":               {flags: []string{"-ldflags", "-linkmode external -extldflags -static"}},
		"go's own linker":        {flags: []string{"-ldflags=-linkmode=internal"}, dynamic: true},
		"RDMA refused":           {env: []string{"SDPGO_RDMA=off"}, dynamic: true},
	} {
		t.Run(name, func(t *testing.T) {
			program := filepath.Join(t.TempDir(), "probe")
			for _, with := range []string{"go", sdpgo(t)} {
				run(t, dir, c.env, append([]string{with, "build", "-o", program}, c.flags...)...)
				dynamic, rdma := linking(t, program)
				assert.Equal(t, c.dynamic, dynamic, with)
				assert.Equal(t, c.rdma && with != "go", rdma, with)
			}
			dialing(program).requireFast(t)
		})
	}
	t.Run("RDMA on request", func(t *testing.T) {
		run(t, dir, []string{"SDPGO_RDMA=Yes"}, sdpgo(t), "build", "-tags=netgo,osusergo")
		_, rdma := linking(t, filepath.Join(dir, "probe"))
		assert.True(t, rdma)
		out, err := command(dir, []string{"SDPGO_RDMA=1", "CGO_ENABLED=0"}, sdpgo(t), "build").CombinedOutput()
		assert.Error(t, err)
		assert.Contains(t, string(out), "RDMA needs cgo")
	})
}

// ownCache returns a build cache that shares the compiled packages of the usual one,
// but not its second GOROOTs.
func ownCache(t *testing.T) string {
	usual, own := strings.TrimSpace(run(t, ".", nil, "go", "env", "GOCACHE")), t.TempDir()
	for i := range 256 {
		name := fmt.Sprintf("%02x", i)
		require.NoError(t, os.Symlink(filepath.Join(usual, name), filepath.Join(own, name)))
	}
	return own
}

func TestBuildsWhereverGoDoes(t *testing.T) {
	dir := folderOf(t, probeModule(t, nil))
	build := func(t *testing.T, env []string, before ...string) {
		program := filepath.Join(t.TempDir(), "probe")
		run(t, dir, env, append(before, sdpgo(t), "build", "-o", program)...)
		dialing(program).requireFast(t)
	}
	for _, option := range []string{"ro", "noexec"} {
		t.Run("a cache that is mounted "+option, func(t *testing.T) {
			testenv.NeedRoot(t, "mount")
			temp := t.TempDir()
			build(t, []string{"GOCACHE=" + ownCache(t), "GOTMPDIR=" + temp}, testenv.Program(t, "unshare"), "--mount", "sh", "-c",
				`mount --bind -o "$0" "$GOCACHE" "$GOCACHE" && exec "$@"`, option)
			left, err := os.ReadDir(temp)
			require.NoError(t, err)
			assert.Empty(t, left)
		})
	}
	t.Run("no network, no modules and no checkout", func(t *testing.T) {
		testenv.NeedRoot(t, "mount")
		checkout, err := filepath.Abs("../..")
		require.NoError(t, err)
		build(t, []string{"GOPROXY=off", "GOMODCACHE=" + t.TempDir()}, testenv.Program(t, "unshare"), "--mount", "--net", "sh", "-c",
			`for hidden in "$0"/*/; do mount -t tmpfs none "$hidden" || exit; done; exec "$@"`, checkout)
	})
	t.Run("after a cleaner", func(t *testing.T) {
		cache := ownCache(t)
		build(t, []string{"GOCACHE=" + cache})
		for _, doomed := range []func(fs.DirEntry) bool{
			func(e fs.DirEntry) bool { return e.Type().IsRegular() },
			func(e fs.DirEntry) bool { return e.Name() == "runtime" || e.Name() == "sdpgo.go" },
		} {
			require.NoError(t, filepath.WalkDir(filepath.Join(cache, "sdpgo"), func(name string, e fs.DirEntry, err error) error {
				if err == nil && doomed(e) {
					err = os.Remove(name)
				}
				return err
			}))
			build(t, []string{"GOCACHE=" + cache})
		}
	})
}

func TestProgramDoesNotDependOnTheCache(t *testing.T) {
	needSlowTests(t)
	dir := folderOf(t, probeModule(t, nil))
	build := func(flags ...string) string {
		program := filepath.Join(t.TempDir(), "probe")
		run(t, dir, []string{"GOCACHE=" + ownCache(t)}, append([]string{sdpgo(t), "build", "-o", program}, flags...)...)
		return program
	}
	goroot := strings.TrimSpace(run(t, dir, nil, "go", "env", "GOROOT"))
	assert.True(t, strings.Contains(string(read(t, build())), goroot+"/src/runtime/proc.go"), "debuggers find the source")
	assert.True(t, slices.Equal(read(t, build("-trimpath")), read(t, build("-trimpath"))), "the build can be reproduced")
}

func TestGoReadsTheProfiles(t *testing.T) {
	needSlowTests(t)
	dir := folderOf(t, fstest.MapFS{
		"go.mod": text("module example.test/covered\n\ngo 1.22\n"),
		"a.go":   text("package covered\n\nimport \"net\"\n\nfunc f() { l, _ := net.Listen(\"tcp\", \"127.0.0.1:0\"); l.Close() }\n"),
		"a_test.go": text(`package covered
			import "testing"
			func Test(*testing.T) { f() }`),
	})
	run(t, dir, nil, sdpgo(t), "test", "-vet=off", "-coverpkg=net/...,syscall,./...", "-coverprofile=cover.out", "-cpuprofile=cpu.out")
	report := run(t, dir, nil, "go", "tool", "cover", "-func=cover.out")
	assert.Regexp(t, `covered/a.go:5:\s+f\s+100.0%`, report)
	assert.Regexp(t, `net/dial.go:\d+:\s+Listen\s+100.0%`, report)
	run(t, dir, nil, "go", "tool", "cover", "-html=cover.out", "-o", os.DevNull)
	run(t, dir, nil, "go", "tool", "preprofile", "-i", "cpu.out", "-o", os.DevNull)
}
