package main

import (
	"cmp"
	"fmt"
	"go/build/constraint"
	"go/parser"
	"io/fs"
	"os"
	"path"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"github.com/sdpnet/sdpnet/cmd/internal/carried"

	// So that sdpgo does not build unless the source that it carries does.
	_ "github.com/sdpnet/sdpnet/internal/sdpgo"
)

const (
	module      = "github.com/sdpnet/sdpnet"
	hookPackage = module + "/internal/sdpgo"

	// relocated begins the import paths of the packages that serve the hooks.
	relocated = "net/internal/sdpgo/"
)

// A library is the source that the hooks need.
type library struct {
	own, others fs.FS
	modules     string // lines for a program's build info
}

func openLibrary() (*library, error) {
	others, err := carried.Dependencies()
	if err != nil {
		return nil, err
	}
	modules, err := fs.ReadFile(others, "modules.txt")
	lib, self := &library{own: carried.Library(), others: others}, debug.Module{Path: module, Version: "(devel)"}
	if dir := os.Getenv("SDPGO_SOURCE"); dir != "" {
		lib.own = os.DirFS(dir)
	} else if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range append(info.Deps, &info.Main) {
			if m.Path == module {
				self = *m
			}
		}
	}
	self.Version = cmp.Or(self.Version, "(devel)")
	lib.modules = (&debug.BuildInfo{Deps: []*debug.Module{&self}}).String() + string(modules)
	return lib, err
}

// folder returns a package's files.
func (lib *library) folder(importPath string) (fs.FS, error) {
	if dir, ok := strings.CutPrefix(importPath, module+"/"); ok {
		return fs.Sub(lib.own, dir)
	}
	return fs.Sub(lib.others, importPath)
}

func isStandard(importPath string) bool {
	first, _, _ := strings.Cut(importPath, "/")
	return !strings.Contains(first, ".")
}

// relocate returns the import path that a package has when it serves the hooks.
// The library and its dependencies become part of the standard library, where
// they are no concern of the program's go.mod.
func relocate(importPath string) string {
	if importPath != "net" && isStandard(importPath) {
		return importPath
	}
	importPath = strings.Replace(importPath, module, "sdpnet", 1)
	return relocated + strings.ReplaceAll(importPath, "/internal/", "/private/")
}

// addLibrary adds the packages that the hooks need. Unless withC is set, they are
// built as they would be without cgo.
func (t tree) addLibrary(lib *library, withC bool) error {
	kinds := []string{".go", ".s"}
	if withC {
		kinds = append(kinds, ".c", ".h")
	}
	for needed, i := []string{hookPackage}, 0; i < len(needed); i++ {
		folder, err := lib.folder(needed[i])
		if err != nil {
			return err
		}
		entries, err := fs.ReadDir(folder, ".")
		if err != nil {
			return fmt.Errorf("%s: %w", needed[i], err)
		}
		for _, entry := range entries {
			name := entry.Name()
			if !slices.Contains(kinds, path.Ext(name)) || strings.HasSuffix(name, "_test.go") {
				continue
			}
			text, err := fs.ReadFile(folder, name)
			if err != nil {
				return err
			}
			imports, err := t.addRelocated(path.Join("src", relocate(needed[i]), name), text, withC)
			if err != nil {
				return err
			}
			for _, importPath := range imports {
				if !isStandard(importPath) && !slices.Contains(needed, importPath) {
					needed = append(needed, importPath)
				}
			}
		}
	}
	return nil
}

var (
	// cName begins the names that the library defines in C, or exports to it.
	cName = regexp.MustCompile(`sdpnet([_A-Z])`)

	cgoTag = regexp.MustCompile(`\bcgo\b`)
)

// addRelocated adds a file with its imports relocated, and returns what they were. C
// has one name space for a whole program, which may import the library too, so C
// names get another prefix.
func (t tree) addRelocated(name string, text []byte, withC bool) (imports []string, err error) {
	if path.Ext(name) == ".go" {
		s, err := parse(name, text, parser.ImportsOnly|parser.ParseComments)
		if err != nil {
			return nil, err
		}
		for _, spec := range s.Imports {
			importPath := strings.Trim(spec.Path.Value, "\"`")
			s.replace(spec.Path, strconv.Quote(relocate(importPath)))
			imports = append(imports, importPath)
		}
		for _, group := range s.Comments {
			for _, c := range group.List {
				if !withC && constraint.IsGoBuild(c.Text) {
					s.replace(c, cgoTag.ReplaceAllString(c.Text, "sdpgo_never"))
				}
			}
		}
		text = s.edited()
	}
	if path.Ext(name) != ".go" || slices.Contains(imports, "C") {
		text = cName.ReplaceAll(text, []byte("sdpgo$1"))
	}
	t[name] = file{text: text}
	return imports, nil
}
