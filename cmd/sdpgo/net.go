package main

import (
	_ "embed"
	"fmt"
	"go/ast"
	"go/build"
	"go/build/constraint"
	"go/parser"
	"go/types"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	//go:embed _net/hooks.go
	hooksFile []byte

	//go:embed _net/adopt.go
	adoptFile []byte
)

const hooksName = "src/net/sdpgo.go"

// The hooks in package net are of three kinds. netFD gains a field. Calls of
// methods on netFD.pfd, which is the socket, go through netFD.sdpgoSocket. And
// these functions get a prefix, so that _net/hooks.go can define their names.
var wrapped = []string{"socket", "fileListener", "netFD.accept", "TCPConn.readFrom", "TCPConn.writeTo", "rawConn.PollFD"}

var (
	// redirected are the socket's methods that a TCP connection or listener uses.
	redirected = regexp.MustCompile(`^(Read|Write|Writev|Close|Shutdown|Dup|Accept|Set(Read|Write)?Deadline|Raw(Control|Read|Write)|[GS]etsockopt\w*)$`)

	// untouched are the socket's members that serve only before it is connected,
	// or for packets, and the number of its descriptor.
	untouched = regexp.MustCompile(`^(Init|WaitWrite|(ReadFrom|ReadMsg|WriteTo|WriteMsg)(Inet[46])?|Sysfd)$`)

	// lenders may pass the socket on, as the wrapped functions keep streams from them.
	lenders = []string{"spliceFrom", "spliceTo", "sendFile", "rawConn.PollFD"}
)

// addNet adds two forms of the toolchain's package net: one with the hooks, in
// its own place, and a plain one for the library. So package net can import the
// library, which gets it into every program, and the library never meets a hook.
func (t tree) addNet(goroot, modules string) error {
	dir := filepath.Join(goroot, "src", "net")
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	var hooked []string
	for _, entry := range entries {
		name := entry.Name()
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			continue
		}
		withCgo, withoutCgo := builds(dir, name, true), builds(dir, name, false)
		if !withCgo && !withoutCgo {
			continue
		}
		text, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return err
		}
		s, err := parse(name, text, parser.ParseComments)
		if err != nil {
			return err
		}
		if withoutCgo { // the library resolves no names
			t["src/"+relocate("net")+"/"+name] = file{text: s.withoutConstraint()}
		}
		found, err := s.addHooks()
		if err != nil {
			return err
		}
		hooked = append(hooked, found...)
		t["src/net/"+name] = file{text: s.edited()}
	}
	want := append([]string{"netFD"}, wrapped...)
	slices.Sort(want)
	if slices.Sort(hooked); !slices.Equal(hooked, want) {
		return fmt.Errorf("it declares %v, where %v are needed", hooked, want)
	}
	t["src/"+relocate("net")+"/sdpgo.go"] = file{text: adoptFile}

	// The go command does not know that the linker adds the modules to the build info.
	// With them in the source, it links again when they change.
	_, err = t.addRelocated(hooksName, fmt.Appendf(slices.Clip(hooksFile), "\nvar sdpgoModules = %q\n", modules), false)
	return err
}

// builds reports whether a file of package net is part of it on Linux.
func builds(dir, name string, cgo bool) bool {
	c := build.Context{GOOS: "linux", GOARCH: "amd64", Compiler: "gc", CgoEnabled: cgo}
	ok, err := c.MatchFile(dir, name)
	return ok || err != nil // parsing it will report the error
}

// withoutConstraint returns the text, to be compiled whatever the build's tags.
func (s source) withoutConstraint() []byte {
	s.edits = nil
	for _, group := range s.Comments {
		for _, c := range group.List {
			if constraint.IsGoBuild(c.Text) {
				s.replace(c, "")
			}
		}
	}
	return s.edited()
}

// addHooks edits a file of package net, and returns the declarations that it
// has changed. A use of the socket that it does not know is an error, as that
// might reach the kernel while the bytes are elsewhere.
func (s *source) addHooks() (hooked []string, err error) {
	for _, decl := range s.Decls {
		function := ""
		if f, ok := decl.(*ast.FuncDecl); ok {
			if function = f.Name.Name; f.Recv != nil {
				function = strings.TrimPrefix(types.ExprString(f.Recv.List[0].Type), "*") + "." + function
			}
			if slices.Contains(wrapped, function) {
				s.insert(f.Name.Pos(), "plain_")
				hooked = append(hooked, function)
			}
		}
		ast.PreorderStack(decl, nil, func(n ast.Node, stack []ast.Node) bool {
			switch n := n.(type) {
			case *ast.TypeSpec:
				if fields, ok := n.Type.(*ast.StructType); ok && n.Name.Name == "netFD" {
					s.insert(fields.Fields.Closing, "sdpgo *sdpgoState ")
					hooked = append(hooked, "netFD")
				}
			case *ast.SelectorExpr:
				if n.Sel.Name != "pfd" {
					break
				}
				member, ok := stack[len(stack)-1].(*ast.SelectorExpr)
				switch {
				case ok && redirected.MatchString(member.Sel.Name):
					s.replace(n.Sel, "sdpgoSocket()")
				case ok && untouched.MatchString(member.Sel.Name), !ok && slices.Contains(lenders, function):
				default:
					err = fmt.Errorf("%v uses the socket in a way that this sdpgo does not know", s.fileSet.Position(n.Pos()))
				}
			}
			return true
		})
	}
	return hooked, err
}
