// Sdprun runs a program that is not written in Go, unchanged, with sdpnet under its TCP
// connections:
//
//	sdprun redis-server --port 6379
//
// It preloads a shim, and then becomes the program. See docs/sdprun.md.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
)

const usage = `Usage: sdprun PROGRAM [ARGUMENT...]
       sdprun -install FOLDER

Runs a program, unchanged, so that its busy TCP connections move to shared
memory when the peer can do the same. SDPNET_DEBUG=1 makes it explain each
choice, and sdpcat ls lists its connections.

The first use builds two libraries, which takes Go and a C compiler. -install
writes them and sdprun to a folder, which then works with neither.
`

// The exit statuses of sdprun itself, which are those of env.
const (
	failed      = 125
	cannotStart = 126
	notFound    = 127
)

func main() {
	flags := flag.NewFlagSet("sdprun", flag.ContinueOnError)
	flags.Usage = func() {}
	folder := flags.String("install", "", "")
	switch err := flags.Parse(os.Args[1:]); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(usage)
	case err != nil, (*folder == "") == (flags.NArg() == 0):
		fmt.Fprint(os.Stderr, usage)
		os.Exit(failed)
	case *folder != "":
		check(install(*folder), failed)
	default:
		program, err := exec.LookPath(flags.Arg(0))
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			check(err, notFound)
		}
		check(err, cannotStart)
		check(preload(program), failed)
		check(become(program, flags.Args()), cannotStart)
	}
}

func check(err error, status int) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "sdprun:", err)
		os.Exit(status)
	}
}
