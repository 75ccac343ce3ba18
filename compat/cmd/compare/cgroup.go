//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Half a core, over the period that container runtimes use.
const (
	quotaMicros  = "50000"
	periodMicros = "100000"
)

// A cgroup is the directory of a control group that this program made.
type cgroup string

// A cgroupPlace is where a group with a CPU quota might be made.
type cgroupPlace struct {
	parent   string
	settings [][2]string // file and value, in order
}

// cgroupPlaces reads the text of /proc/self/cgroup.
func cgroupPlaces(membership string) []cgroupPlace {
	const root = "/sys/fs/cgroup"
	var places []cgroupPlace
	for line := range strings.Lines(membership) {
		f := strings.SplitN(strings.TrimSpace(line), ":", 3)
		switch {
		case len(f) < 3:
		case slices.Contains(strings.Split(f[1], ","), "cpu"):
			v1 := [][2]string{{"cpu.cfs_period_us", periodMicros}, {"cpu.cfs_quota_us", quotaMicros}}
			// In a container the mount's root may be our own group.
			return []cgroupPlace{{filepath.Join(root, "cpu", f[2]), v1}, {filepath.Join(root, "cpu"), v1}}
		case f[0] == "0":
			// In version 2 only the root can have both processes and
			// children with quotas, so the new group is our sibling.
			v2 := [][2]string{{"cpu.max", quotaMicros + " " + periodMicros}}
			places = []cgroupPlace{{filepath.Join(root, filepath.Dir(f[2])), v2}, {root, v2}}
		}
	}
	return places
}

func newCgroup() (cgroup, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", err
	}
	err = errors.New("no CPU controller")
	for _, p := range cgroupPlaces(string(membership)) {
		var g cgroup
		if g, err = p.make(); err == nil {
			return g, nil
		}
	}
	return "", fmt.Errorf("cannot make a cgroup with a CPU quota, which usually takes root: %w", err)
}

func (p cgroupPlace) make() (cgroup, error) {
	g := cgroup(filepath.Join(p.parent, fmt.Sprintf("sdpnet-compare-%d", os.Getpid())))
	if err := os.Mkdir(string(g), 0o755); err != nil {
		return "", err
	}
	for _, s := range p.settings {
		if err := g.set(s[0], s[1]); err != nil {
			return "", errors.Join(err, g.remove())
		}
	}
	return g, nil
}

// set never creates the file: if it is missing, so is the controller.
func (g cgroup) set(file, value string) error {
	f, err := os.OpenFile(filepath.Join(string(g), file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

// command runs program inside g, under the process ID that Start reports.
func (g cgroup) command(program string) *exec.Cmd {
	return exec.Command("/bin/sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$1"`, string(g), program)
}

func (g cgroup) remove() error { return os.Remove(string(g)) }
