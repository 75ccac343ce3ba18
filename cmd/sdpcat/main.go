// Sdpcat is netcat for sdpnet: it copies its standard input and output over
// shared memory, RDMA or TCP. Its subcommands measure the transports, explain
// why one is not used, list adapters, connections and totals, put a running
// program's streams on TCP, and forward the connections of other programs. Run
// sdpcat -h, or see docs/sdpcat.md.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
)

// The exit statuses, besides 0.
const (
	exitFailure = 1
	exitUsage   = 2
)

var (
	// errHelped means that the help has been printed, as was asked.
	errHelped = errors.New("help requested")

	// errReported is a failure that the command's output has explained.
	errReported = errors.New("failed")
)

// A usageError is a mistake on the command line.
type usageError string

func (e usageError) Error() string { return string(e) }

func usagef(format string, args ...any) error { return usageError(fmt.Sprintf(format, args...)) }

var subcommands = map[string]func(args []string) error{
	"bench":   runBench,
	"devices": runDevices,
	"doctor":  runDoctor,
	"down":    runDown,
	"up":      runUp,
	"ls":      runLs,
	"stats":   runStats,
	"proxy":   runProxy,
}

func main() {
	name, run, args := "sdpcat", runNetcat, os.Args[1:]
	if len(args) > 0 && subcommands[args[0]] != nil {
		name, run, args = name+" "+args[0], subcommands[args[0]], args[1:]
	}
	switch err := run(args); {
	case err == nil, errors.Is(err, errHelped):
	case errors.As(err, new(usageError)):
		logf("%v\nRun '%s -h' for help.", err, name)
		os.Exit(exitUsage)
	case errors.Is(err, errReported):
		os.Exit(exitFailure)
	default:
		logf("%v", err)
		os.Exit(exitFailure)
	}
}

func logf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "sdpcat: "+format+"\n", args...)
}

func printJSON(v any) error {
	enc := json.NewEncoder(os.Stdout)
	enc.SetIndent("", "  ")
	enc.SetEscapeHTML(false)
	return enc.Encode(v)
}

func version() string {
	v := "(devel)"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		v = info.Main.Version
	}
	return fmt.Sprintf("sdpcat %s %s %s/%s", v, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
