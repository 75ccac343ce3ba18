package carried

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"flag"
	"go/build"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	module      = "github.com/sdpnet/sdpnet"
	hookPackage = module + "/internal/sdpgo"
)

var update = flag.Bool("update", false, "write dependencies.zip")

func goOutput(t *testing.T, args ...string) string {
	cmd := exec.Command("go", args...)
	cmd.Env, cmd.Stderr = append(cmd.Environ(), "GOOS=linux"), t.Output()
	out, err := cmd.Output()
	require.NoError(t, err)
	return string(out)
}

// wantedDependencies reads what dependencies.zip should hold from the module cache.
func wantedDependencies(t *testing.T) map[string][]byte {
	var targets []build.Context
	for _, target := range strings.Fields(goOutput(t, "tool", "dist", "list")) {
		if arch, ok := strings.CutPrefix(target, "linux/"); ok {
			plain := build.Context{GOOS: "linux", GOARCH: arch, Compiler: "gc", ReleaseTags: build.Default.ReleaseTags}
			tagged := plain
			tagged.BuildTags = []string{"race", "msan", "asan", "purego"}
			targets = append(targets, plain, tagged)
		}
	}
	files, modules := map[string][]byte{}, map[string]string{}
	add := func(folder, dir, name string) {
		text, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		files[folder+"/"+name] = text
	}
	for list := json.NewDecoder(strings.NewReader(goOutput(t, "list", "-deps", "-json=ImportPath,Dir,Module", hookPackage))); list.More(); {
		var p struct {
			ImportPath, Dir string
			Module          struct{ Path, Version, Sum, Dir string }
		}
		require.NoError(t, list.Decode(&p))
		m := p.Module
		if m.Path == "" || m.Path == module {
			continue
		}
		modules[m.Path] = (&debug.BuildInfo{Deps: []*debug.Module{{Path: m.Path, Version: m.Version, Sum: m.Sum}}}).String()
		add(m.Path, m.Dir, "LICENSE")
		entries, err := os.ReadDir(p.Dir)
		require.NoError(t, err)
		for _, entry := range entries {
			if !strings.HasSuffix(entry.Name(), "_test.go") && slices.ContainsFunc(targets, func(c build.Context) bool {
				builds, _ := c.MatchFile(p.Dir, entry.Name())
				return builds
			}) {
				add(p.ImportPath, p.Dir, entry.Name())
			}
		}
	}
	files["modules.txt"] = []byte(strings.Join(slices.Sorted(maps.Values(modules)), ""))
	return files
}

func TestDependenciesAreThoseOfGoMod(t *testing.T) {
	want := wantedDependencies(t)
	names := slices.Sorted(maps.Keys(want))
	if *update {
		var archive bytes.Buffer
		w := zip.NewWriter(&archive)
		for _, name := range names {
			f, err := w.Create(name)
			require.NoError(t, err)
			_, err = f.Write(want[name])
			require.NoError(t, err)
		}
		require.NoError(t, w.Close())
		require.NoError(t, os.WriteFile("dependencies.zip", archive.Bytes(), 0o666))
		return
	}
	const cure = "run go generate ./cmd/internal/carried"
	r, err := zip.NewReader(strings.NewReader(dependencies), int64(len(dependencies)))
	require.NoError(t, err)
	require.Len(t, r.File, len(names), cure)
	for _, name := range names {
		got, err := fs.ReadFile(r, name)
		require.NoError(t, err, cure)
		require.True(t, bytes.Equal(want[name], got), "%s differs: %s", name, cure)
	}
}
