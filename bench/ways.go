package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// A way is one contender: a way to carry a workload.
type way struct {
	name  string
	title string

	// build is net, lib, sdpgo or a release's commit. It is empty for a way that
	// is not our worker, and which has measure instead.
	build   string
	measure func(cell) (float64, error) // the nanoseconds of an operation

	network  string // if not tcp
	zeroCopy string
	buffers  bool
	env      []string
}

var (
	plain    = way{name: "net", title: "TCP", build: "net"}
	library  = way{name: "lib", title: "library", build: "lib"}
	hooked   = way{name: "sdpgo", title: "sdpgo", build: "sdpgo"}
	unixSock = way{name: "unix", title: "Unix socket", build: "net", network: "unix"}
	shm      = way{name: "direct", title: "`shm`", build: "lib", network: "shm"}
	rdma     = way{name: "direct", title: "`rdma`", build: "lib", network: "rdma"}
	released = release("9bea78f")
	ucx      = way{name: "ucx", title: "UCX", measure: measureUCX}
	hardware = way{name: "limit", title: "hardware limit", measure: measureLimit}
	rstream  = way{name: "rstream", title: "`rstream`", measure: measureRstream}
)

// firstRelease keeps no count of the bytes on each path.
const firstRelease = "42ef681"

func release(commit string) way { return way{name: commit, title: "release " + commit, build: commit} }

func perftest(program string) way {
	return way{name: program, title: "`" + program + "`", measure: func(c cell) (float64, error) { return measurePerftest(program, c) }}
}

// ours reports whether the library carries the way's bytes.
func (w way) ours() bool { return w.build != "" && w.build != plain.build }

func pathOf(build, name string) string { return filepath.Join(*binDir, build, name) }

// buildAll builds the programs of the cells, and no others.
func buildAll(cells []cell) error {
	var targets [][2]string
	for _, c := range cells {
		for _, p := range append(c.servers(""), c.client()) {
			if t := [2]string{p.build, p.program}; c.way.build != "" && !slices.Contains(targets, t) {
				targets = append(targets, t)
			}
		}
	}
	for _, t := range targets {
		if err := build(t[0], t[1]); err != nil {
			return fmt.Errorf("building %s for %s: %w", t[1], t[0], err)
		}
	}
	return nil
}

// packages gives the real programs' packages, in the module bench/programs.
var packages = map[string]string{
	"client": "./client",
	"redis":  "./redis",
	"etcd":   "go.etcd.io/etcd/server/v3",
	"nats":   "github.com/nats-io/nats-server/v2",
	"caddy":  "github.com/caddyserver/caddy/v2/cmd/caddy",
}

func build(kind, program string) error {
	out, err := filepath.Abs(pathOf(kind, program))
	if err != nil {
		return err
	}
	goCommand, dir, args := "go", "bench", []string{"./worker"}
	if name, ok := packages[program]; ok {
		dir, args = "bench/programs", []string{"-ldflags=-s", name}
	}
	switch kind {
	case installed:
		return execute(".", "go", "run", "./cmd/sdprun", "-install", filepath.Dir(out))
	case library.build:
	case hooked.build:
		goCommand = filepath.Join(out, "../sdpgo")
		err = execute(".", "go", "build", "-o", goCommand, "./cmd/sdpgo")
		fallthrough
	case plain.build:
		args = append([]string{"-tags=plain"}, args...)
	default:
		// Today's worker and workloads go into a copy of the release.
		dir = filepath.Join(out, "../_source/bench")
		err = execute(".", "sh", "-ec", `rm -rf "$2"; mkdir -p "$2/bench"; git archive "$1" | tar -xC "$2"
			rm -rf "$2/bench/worker" "$2/bench/job" "$2/internal/bench"
			cp -r internal/bench "$2/internal"; cp -r bench/go.* bench/worker bench/job "$2/bench"`, "sh", kind, filepath.Dir(dir))
	}
	if err != nil {
		return err
	}
	return execute(dir, goCommand, append([]string{"build", "-buildvcs=false", "-o", out}, args...)...)
}

func execute(dir, program string, args ...string) error {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, os.Stderr, os.Stderr
	return cmd.Run()
}
