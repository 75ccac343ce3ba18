package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"go/parser"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	// So that whatever fetches or vendors sdpgo brings all the source that it needs.
	_ "github.com/sdpnet/sdpnet/internal/sdpgo"
)

const (
	module      = "github.com/sdpnet/sdpnet"
	hookPackage = module + "/internal/sdpgo"
)

// relocate returns the import path that a package has when it serves the hooks.
// The library and its dependencies become part of the standard library, where
// they are no concern of the program's go.mod.
func relocate(importPath string) string {
	if first, _, _ := strings.Cut(importPath, "/"); importPath != "net" && !strings.Contains(first, ".") {
		return importPath
	}
	importPath = strings.Replace(importPath, module, "sdpnet", 1)
	return "net/internal/sdpgo/" + strings.ReplaceAll(importPath, "/internal/", "/private/")
}

// addLibrary adds the packages that the hooks need.
func (t tree) addLibrary(tc *toolchain) error {
	dir, err := sourceDir(tc)
	if err != nil {
		return err
	}
	list, err := tc.run(dir, "list", "-deps", "-f", "{{if not .Standard}}{{.ImportPath}} {{.Dir}}{{end}}", hookPackage)
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(list)) {
		importPath, dir, _ := strings.Cut(strings.TrimSpace(line), " ")
		entries, err := os.ReadDir(dir)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			name := entry.Name()
			if !slices.Contains([]string{".go", ".s", ".c", ".h"}, path.Ext(name)) || strings.HasSuffix(name, "_test.go") {
				continue
			}
			text, err := os.ReadFile(filepath.Join(dir, name))
			if err == nil {
				err = t.addRelocated(path.Join("src", relocate(importPath), name), text)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// cName begins the names that the library defines in C, or exports to it.
var cName = regexp.MustCompile(`sdpnet([_A-Z])`)

// addRelocated adds a file, with its imports relocated. C has one name space for a
// whole program, which may import the library too, so C names get another prefix.
func (t tree) addRelocated(name string, text []byte) error {
	usesC := path.Ext(name) != ".go"
	if !usesC {
		s, err := parse(name, text, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range s.Imports {
			importPath := strings.Trim(spec.Path.Value, "\"`")
			s.replace(spec.Path, strconv.Quote(relocate(importPath)))
			usesC = usesC || importPath == "C"
		}
		text = s.edited()
	}
	if usesC {
		text = cName.ReplaceAll(text, []byte("sdpgo$1"))
	}
	t[name] = text
	return nil
}

// sourceDir returns the folder of the source that this sdpgo was built from.
func sourceDir(tc *toolchain) (string, error) {
	if dir := os.Getenv("SDPGO_SOURCE"); dir != "" {
		return dir, nil
	}
	_, file, _, _ := runtime.Caller(0) // in the module cache, or in a checkout
	if _, err := os.Stat(file); err == nil && filepath.IsAbs(file) {
		return filepath.Join(file, "../../.."), nil
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		if m := cmp.Or(info.Main.Replace, &info.Main); m.Sum != "" {
			return download(tc, m)
		}
	}
	return "", fmt.Errorf("this sdpgo was built from %s, which is not here: set SDPGO_SOURCE to a checkout of the same version", path.Dir(file))
}

// download brings m into the module cache, and returns its folder.
func download(tc *toolchain, m *debug.Module) (string, error) {
	// A module of its own gives the go command the checksum to insist on.
	dir, err := os.MkdirTemp("", "sdpgo")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	for name, text := range map[string]string{
		"go.mod": "module sdpgo\n",
		"go.sum": fmt.Sprintln(m.Path, m.Version, m.Sum),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666); err != nil {
			return "", err
		}
	}
	out, err := tc.run(dir, "mod", "download", "-json", m.Path+"@"+m.Version)
	var result struct{ Dir, Error string }
	if json.Unmarshal(out, &result) != nil || err != nil {
		return "", fmt.Errorf("%w%s", err, result.Error)
	}
	return result.Dir, nil
}
