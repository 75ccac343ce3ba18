// Pick prints the -test.run pattern that selects the RDMA cases of the package
// in a folder, or nothing if it has none.
//
// Those are the tests with "rdma" in their names, in either case, and the
// subtests so named of the other tests. A pattern cannot say that without also
// running every test that has no subtests, so the source decides which tests may
// have one: those that reach the string "rdma" or testenv's lists of transports.
package main

import (
	"fmt"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: pick FOLDER")
		os.Exit(2)
	}
	pattern, err := pick(os.Args[1])
	if err != nil {
		fmt.Fprintln(os.Stderr, "pick:", err)
		os.Exit(1)
	}
	fmt.Println(pattern)
}

// facts are what one top-level declaration mentions.
type facts struct {
	names         map[string]bool
	rdma, subtest bool
}

func pick(dir string) (string, error) {
	pkg, err := build.ImportDir(dir, 0)
	if err != nil {
		return "", err
	}
	decls := map[string]*facts{}
	for _, name := range slices.Concat(pkg.TestGoFiles, pkg.XTestGoFiles) {
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			return "", err
		}
		collect(file, decls)
	}
	var whole, partly []string
	for _, name := range slices.Sorted(maps.Keys(decls)) {
		if !strings.HasPrefix(name, "Test") || name == "TestMain" {
			continue
		}
		if rdmaName.MatchString(name) {
			whole = append(whole, name)
		} else if f := reach(name, decls, map[string]bool{}); f.rdma && f.subtest {
			partly = append(partly, name)
		}
	}
	var patterns []string
	if len(whole) > 0 {
		patterns = append(patterns, "^("+strings.Join(whole, "|")+")$")
	}
	if len(partly) > 0 {
		patterns = append(patterns, "^("+strings.Join(partly, "|")+")$/"+rdmaName.String())
	}
	return strings.Join(patterns, "|"), nil
}

var rdmaName = regexp.MustCompile(`(rdma|RDMA)`)

func collect(file *ast.File, decls map[string]*facts) {
	for _, decl := range file.Decls {
		switch decl := decl.(type) {
		case *ast.FuncDecl:
			scan(decl.Name.Name, decl, decls)
		case *ast.GenDecl:
			for _, spec := range decl.Specs {
				if value, ok := spec.(*ast.ValueSpec); ok {
					for _, name := range value.Names {
						scan(name.Name, value, decls)
					}
				}
			}
		}
	}
}

func scan(name string, node ast.Node, decls map[string]*facts) {
	f := decls[name] // methods may share a name
	if f == nil {
		f = &facts{names: map[string]bool{}}
		decls[name] = f
	}
	ast.Inspect(node, func(n ast.Node) bool {
		switch n := n.(type) {
		case *ast.Ident:
			f.names[n.Name] = true
		case *ast.BasicLit:
			f.rdma = f.rdma || strings.HasPrefix(n.Value, `"rdma`)
		case *ast.SelectorExpr:
			pkg, _ := n.X.(*ast.Ident)
			lists := pkg != nil && pkg.Name == "testenv" && strings.HasSuffix(n.Sel.Name, "Transports")
			f.rdma = f.rdma || lists
			f.subtest = f.subtest || lists || pkg != nil && pkg.Name == "t" && n.Sel.Name == "Run"
		}
		return true
	})
}

// reach sums the facts of a declaration and of all that it mentions.
func reach(name string, decls map[string]*facts, seen map[string]bool) (sum facts) {
	f := decls[name]
	if f == nil || seen[name] {
		return sum
	}
	seen[name] = true
	sum = facts{rdma: f.rdma, subtest: f.subtest}
	for other := range f.names {
		o := reach(other, decls, seen)
		sum.rdma, sum.subtest = sum.rdma || o.rdma, sum.subtest || o.subtest
	}
	return sum
}
