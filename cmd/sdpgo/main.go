// Sdpgo is the go command for programs that are to use sdpnet with no change to
// their source:
//
//	sdpgo build ./cmd/server
//
// It runs go with the same arguments. For build, run, test and install it gives go a
// second GOROOT, in which package net hands TCP connections to the library. See
// docs/sdpgo.md.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const usage = `Usage: sdpgo build|run|test|install [go's own arguments]

Builds a Go program, unchanged, so that its TCP connections move to shared
memory or RDMA when the peer can do the same. SDPNET_DEBUG=1 makes the program
explain each choice, and sdpcat ls lists its connections.

Every other command goes to the real go, so sdpgo can stand in for it.
`

// building are the commands that get the second GOROOT.
var building = []string{"build", "run", "test", "install"}

func main() {
	status, err := dispatch(strings.TrimSuffix(filepath.Base(os.Args[0]), ".exe"), os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "sdpgo:", err)
		status = 1
	}
	os.Exit(status)
}

// dispatch does the work of the name by which this program was called.
func dispatch(name string, args []string) (status int, err error) {
	switch {
	case os.Getenv(probeVariable) != "":
		return probeStatus, nil
	case wrappedTools[name] != nil:
		return runTool(os.Args[0], wrappedTools[name], args)
	case name != "go" && len(args) == 0:
		fmt.Fprint(os.Stderr, usage)
		return 2, nil
	case name != "go" && slices.Contains([]string{"-h", "-help", "--help"}, args[0]):
		fmt.Print(usage)
		return 0, nil
	}
	realGo, err := findGo()
	if err != nil {
		return 0, err
	}
	plain := command{realGo, args, os.Environ()}
	dir, rest := cutDirFlag(args)
	if len(rest) == 0 || !slices.Contains(building, rest[0]) {
		return plain.become()
	}
	b := request{realGo, dir, rest}
	tc, err := b.toolchain()
	if err != nil {
		return 0, err
	}
	if tc.GOOS != "linux" {
		return plain.become()
	}
	files, err := b.overlay(tc)
	if err != nil {
		return 0, err
	}
	return files.runGo(tc, args)
}

// A request is a go command that builds.
type request struct {
	realGo string
	dir    string   // from -C
	args   []string // without -C
}

// overlay returns what the second GOROOT needs for b.
func (b request) overlay(tc *toolchain) (tree, error) {
	if err := tc.checkRelease(); err != nil {
		return nil, err
	}
	withC, err := b.wantsRDMA(tc)
	if err != nil {
		return nil, err
	}
	lib, err := openLibrary()
	if err != nil {
		return nil, fmt.Errorf("cannot read the source of sdpnet: %w", err)
	}
	files := tree{}
	if err := files.addNet(tc.GOROOT, lib.modules); err != nil {
		return nil, fmt.Errorf("cannot hook package net of %s in %s: %w", tc.GOVERSION, tc.GOROOT, err)
	}
	if err := files.addSyscall(tc.GOROOT); err != nil {
		return nil, fmt.Errorf("cannot hook package syscall of %s in %s: %w", tc.GOVERSION, tc.GOROOT, err)
	}
	if err := files.addLibrary(lib, withC); err != nil {
		return nil, fmt.Errorf("cannot read the source of sdpnet: %w", err)
	}
	return files, files.addTools(tc, lib.modules)
}
