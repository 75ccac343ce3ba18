// Sdpgo is the go command for programs that are to use sdpnet with no change to
// their source:
//
//	sdpgo build ./cmd/server
//
// It runs go with the same arguments, on a second GOROOT in which package net
// hands TCP connections to the library. See docs/sdpgo.md.
package main

import (
	"fmt"
	"os"
	"slices"
)

const usage = `Usage: sdpgo build|run|test|install [go's own arguments]

Builds a Go program, unchanged, so that its TCP connections move to shared
memory or RDMA when the peer can do the same. SDPNET_DEBUG=1 makes the program
explain each choice, and sdpcat ls lists its connections.
`

var commands = []string{"build", "run", "test", "install"}

func main() {
	args := os.Args[1:]
	if len(args) == 1 && slices.Contains([]string{"help", "-h", "-help", "--help"}, args[0]) {
		fmt.Print(usage)
		return
	}
	dir, rest := cutDirFlag(args)
	if len(rest) == 0 || !slices.Contains(commands, rest[0]) {
		fmt.Fprint(os.Stderr, usage)
		os.Exit(2)
	}
	program, env, err := prepare(dir, rest)
	if err == nil {
		err = become(program, args, env)
	}
	fmt.Fprintln(os.Stderr, "sdpgo:", err)
	os.Exit(1)
}

// prepare returns the go command that is to run args in dir, and its environment.
func prepare(dir string, args []string) (program string, env []string, err error) {
	tc, err := findToolchain(dir, args)
	if err != nil {
		return "", nil, err
	}
	if tc.GOOS != "linux" {
		return tc.command(), os.Environ(), nil
	}
	if err := tc.checkRelease(); err != nil {
		return "", nil, err
	}
	files := tree{}
	if err := files.addNet(tc.GOROOT); err != nil {
		return "", nil, fmt.Errorf("cannot hook package net of %s in %s: %w", tc.GOVERSION, tc.GOROOT, err)
	}
	if err := files.addLibrary(tc); err != nil {
		return "", nil, fmt.Errorf("cannot find the source of sdpnet: %w", err)
	}
	return makeGOROOT(tc, files)
}
