//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const memoryLimit = 200 << 20

// A cgroupLimit says how each version of cgroups sets one limit.
type cgroupLimit struct {
	controller string
	v1, v2     [][2]string // file and value, in order
}

var (
	// halfACore uses the period that container runtimes use.
	halfACore = cgroupLimit{
		"cpu", [][2]string{{"cpu.cfs_period_us", "100000"}, {"cpu.cfs_quota_us", "50000"}}, [][2]string{{"cpu.max", "50000 100000"}},
	}
	littleMemory = cgroupLimit{
		"memory", [][2]string{{"memory.limit_in_bytes", strconv.Itoa(memoryLimit)}}, [][2]string{{"memory.max", strconv.Itoa(memoryLimit)}},
	}
)

// A cgroup is a control group that this program made.
type cgroup struct {
	dir string
	v2  bool
}

// A cgroupPlace is where a group with a limit might be made.
type cgroupPlace struct {
	parent string
	v2     bool
}

// places reads the text of /proc/self/cgroup.
func (l cgroupLimit) places(membership string) []cgroupPlace {
	const root = "/sys/fs/cgroup"
	var places []cgroupPlace
	for line := range strings.Lines(membership) {
		f := strings.SplitN(strings.TrimSpace(line), ":", 3)
		switch {
		case len(f) < 3:
		case slices.Contains(strings.Split(f[1], ","), l.controller):
			// In a container the mount's root may be our own group.
			return []cgroupPlace{{parent: filepath.Join(root, l.controller, f[2])}, {parent: filepath.Join(root, l.controller)}}
		case f[0] == "0":
			// In version 2 only the root can have both processes and
			// children with limits, so the new group is our sibling.
			places = []cgroupPlace{{filepath.Join(root, filepath.Dir(f[2])), true}, {root, true}}
		}
	}
	return places
}

func newCgroup(l cgroupLimit) (*cgroup, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	err = errors.New("no such controller")
	for _, p := range l.places(string(membership)) {
		var g *cgroup
		if g, err = p.make(l); err == nil {
			return g, nil
		}
	}
	return nil, fmt.Errorf("cannot make a cgroup with a %s limit, which usually takes root: %w", l.controller, err)
}

func (p cgroupPlace) make(l cgroupLimit) (*cgroup, error) {
	g := &cgroup{filepath.Join(p.parent, fmt.Sprintf("sdpnet-compare-%d", os.Getpid())), p.v2}
	if err := os.Mkdir(g.dir, 0o755); err != nil {
		return nil, err
	}
	settings := l.v1
	if p.v2 {
		settings = l.v2
	}
	for _, s := range settings {
		if err := g.set(s[0], s[1]); err != nil {
			return nil, errors.Join(err, g.remove())
		}
	}
	return g, nil
}

// set never creates the file: if it is missing, so is the controller.
func (g *cgroup) set(file, value string) error {
	f, err := os.OpenFile(filepath.Join(g.dir, file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

// enclose makes cmd run inside g, under the process ID that Start reports.
func (g *cgroup) enclose(cmd *exec.Cmd) {
	cmd.Path, cmd.Args = "/bin/sh", []string{"sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$1"`, g.dir, cmd.Path}
}

// peakMemory returns the most bytes that were charged to g. Version 1 does not
// charge the buffers of TCP sockets.
func (g *cgroup) peakMemory() (float64, error) {
	file := "memory.max_usage_in_bytes"
	if g.v2 {
		file = "memory.peak"
	}
	text, err := os.ReadFile(filepath.Join(g.dir, file))
	if err != nil {
		return 0, unavailable{err}
	}
	return strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
}

func (g *cgroup) remove() error { return os.Remove(g.dir) }
