package sdpgo

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// nextGo is the newest release that sdpgo knows. The go command downloads it
// into the module cache.
const nextGo = "go1.27.5"

func text(s string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(s)} }

func read(t *testing.T, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(name)
	require.NoError(t, err)
	return data
}

// probeModule returns a module of the probe, with more files.
func probeModule(t *testing.T, more fstest.MapFS) fstest.MapFS {
	files := fstest.MapFS{
		"go.mod":  text("module example.test/probe\n\ngo 1.22\n"),
		"main.go": {Data: read(t, "testdata/probe/main.go")},
	}
	for name, file := range more {
		files[name] = file
	}
	return files
}

func folderOf(t *testing.T, files fs.FS) string {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, files))
	return dir
}

func checksums(t *testing.T, dir string) map[string][sha256.Size]byte {
	sums := map[string][sha256.Size]byte{}
	require.NoError(t, filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			sums[name] = sha256.Sum256(read(t, name))
		}
		return err
	}))
	return sums
}

func TestNothingOfTheUsersChanges(t *testing.T) {
	withDependency := func(goMod string) fstest.MapFS {
		return probeModule(t, fstest.MapFS{
			"go.mod":        text("module example.test/probe\n\ngo 1.22\n" + goMod),
			"uses.go":       text("package main\n\nimport _ \"golang.org/x/sys/unix\"\n"),
			"sys/go.mod":    text("module golang.org/x/sys\n"), // of which the library could make no use
			"sys/unix/a.go": text("package unix\n"),
		})
	}
	for name, c := range map[string]struct {
		files fstest.MapFS
		setUp []string
	}{
		"vendor":    {withDependency("require golang.org/x/sys v0.1.0\nreplace golang.org/x/sys => ./sys\n"), []string{"go", "mod", "vendor"}},
		"workspace": {withDependency(""), []string{"go", "work", "init", ".", "sys"}},
	} {
		t.Run(name, func(t *testing.T) {
			dir, out := folderOf(t, c.files), t.TempDir()
			run(t, dir, nil, c.setUp...)
			netDir := filepath.Join(strings.TrimSpace(run(t, dir, nil, "go", "env", "GOROOT")), "src/net")
			build := func(with, name string) (program, log string) {
				program = filepath.Join(out, name)
				return program, run(t, "/", nil, with, "build", "-C", dir, "-x", "-o", program)
			}
			source, netSource := checksums(t, dir), checksums(t, netDir)
			before, _ := build("go", "before")
			hooked, log := build(sdpgo(t), "hooked")
			require.Contains(t, log, "/compile ")
			dialing(hooked).requireFast(t)

			_, log = build(sdpgo(t), "again")
			assert.NotContains(t, log, "/compile ", "the build cache serves sdpgo")
			after, log := build("go", "after")
			assert.NotContains(t, log, "/compile ", "the build cache still serves go")
			assert.True(t, bytes.Equal(read(t, before), read(t, after)), "go builds the same program as before")
			dialing(after).requirePlain(t)
			assert.Equal(t, source, checksums(t, dir))
			assert.Equal(t, netSource, checksums(t, netDir))
		})
	}
}

func TestRunPassesArgumentsAndStatus(t *testing.T) {
	dialing(sdpgo(t), "run", "./testdata/probe").requireFast(t)

	cmd := command(".", nil, sdpgo(t), "run", "./testdata/missing")
	out, _ := cmd.CombinedOutput()
	assert.Equal(t, 1, cmd.ProcessState.ExitCode())
	assert.Contains(t, string(out), "testdata/missing")
}

func TestGoIsPlainInsideATest(t *testing.T) {
	dir := folderOf(t, fstest.MapFS{
		"go.mod": text("module example.test/inner\n\ngo 1.22\n"),
		"a_test.go": text(`package inner
			import ("os"; "os/exec"; "testing")
			func Test(*testing.T) { cmd := exec.Command("go", "list", "-deps", "net"); cmd.Stdout = os.Stdout; cmd.Run() }`),
	})
	out := run(t, dir, nil, sdpgo(t), "test", "-v", "-vet=off")
	assert.Contains(t, out, "\nnet/netip\n")
	assert.NotContains(t, out, "sdpgo")
}

func TestKindsOfBuild(t *testing.T) {
	needSlowTests(t)
	otherArch := map[string]string{"amd64": "386"}[runtime.GOARCH] // one that runs here
	for name, c := range map[string]struct{ env, flags []string }{
		"race":                                {flags: []string{"-race"}},
		"cross-compiled, no cgo and trimpath": {[]string{"GOARCH=" + otherArch, "CGO_ENABLED=0"}, []string{"-trimpath"}},
		"downloaded toolchain":                {env: []string{"GOTOOLCHAIN=" + nextGo}},
	} {
		t.Run(name, func(t *testing.T) {
			program := filepath.Join(t.TempDir(), "probe")
			run(t, "testdata/probe", c.env, append([]string{sdpgo(t), "build", "-o", program}, c.flags...)...)
			dialing(program).requireFast(t)
			trial{program: []string{program}, way: "Listen", means: "RawConn.Read"}.requireFast(t)
		})
	}
}

func TestOtherSystemsGetThePlainProgram(t *testing.T) {
	plan := func(with string) string {
		return run(t, "testdata/probe", []string{"GOOS=darwin"}, with, "build", "-n", "-a", "-o", os.DevNull)
	}
	assert.True(t, plan("go") == plan(sdpgo(t)))
}

// publish adds version 1.0.0 of a module to the proxy in dir.
func publish(t *testing.T, dir, path string, files fs.FS) {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	require.NoError(t, fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (name == "compat" || name == ".git"):
			return fs.SkipDir
		case !entry.Type().IsRegular() || name != "go.mod" && entry.Name() == "go.mod":
			return nil
		}
		data, err := fs.ReadFile(files, name)
		require.NoError(t, err)
		file, err := w.Create(path + "@v1.0.0/" + name)
		require.NoError(t, err)
		_, err = file.Write(data)
		return err
	}))
	require.NoError(t, w.Close())
	goMod, err := fs.ReadFile(files, "go.mod")
	require.NoError(t, err)
	require.NoError(t, os.CopyFS(filepath.Join(dir, path, "@v"), fstest.MapFS{
		"list": text("v1.0.0\n"), "v1.0.0.info": text(`{"Version": "v1.0.0"}`),
		"v1.0.0.mod": {Data: goMod}, "v1.0.0.zip": {Data: archive.Bytes()},
	}))
}

func TestInstallByVersion(t *testing.T) {
	needSlowTests(t)
	proxy, gobin, modules := t.TempDir(), t.TempDir(), t.TempDir()
	publish(t, proxy, module, os.DirFS("../.."))
	publish(t, proxy, "example.test/probe", probeModule(t, nil))
	downloads := filepath.Join(strings.TrimSpace(run(t, ".", nil, "go", "env", "GOMODCACHE")), "cache/download")
	env := []string{
		"GOPROXY=file://" + proxy + ",file://" + downloads, "GOSUMDB=off",
		"GOBIN=" + gobin, "GOMODCACHE=" + modules, "GOFLAGS=-modcacherw",
	}
	installed := filepath.Join(gobin, "sdpgo")
	run(t, "/", env, "go", "install", module+"/cmd/sdpgo@latest")

	// It needs no network, nor the checksum database.
	run(t, folderOf(t, probeModule(t, nil)), append(env, "GOPROXY=off", "GOSUMDB=sum.golang.org"), installed, "build", "-o", os.DevNull)

	require.NoError(t, os.RemoveAll(modules), "as go clean -modcache does")
	run(t, "/", env, installed, "install", "example.test/probe@v1.0.0")
	p := dialing(filepath.Join(gobin, "probe")).connect(t)
	p.awaitSHM(t)
	assert.Equal(t, "v1.0.0", p.listing(t).Version)
	assert.Contains(t, run(t, gobin, nil, "go", "version", "-m", "probe"), "\tdep\t"+module+"\tv1.0.0\th1:")
}
