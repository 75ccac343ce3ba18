package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// A condition is what a row's processes have to put up with.
type condition int

const (
	oneCore     condition = iota + 1 // both are bound to the same core
	oneProc                          // both have GOMAXPROCS=1
	quota                            // both share a cgroup with half a core
	crowded                          // twice as many busy processes as cores run beside them
	plainServer                      // the server uses package net in every way
	plainClient                      // the client does
)

// impose prepares the stage's condition.
func (s *stage) impose() error {
	switch s.cell.condition {
	case quota:
		parent, file, limit := "/sys/fs/cgroup", "cpu.max", "50000 100000"
		if _, err := os.Stat("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"); err == nil { // version 1
			parent, file, limit = "/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "50000"
		}
		dir, err := os.MkdirTemp(parent, "sdpnet-bench")
		if err != nil {
			return fmt.Errorf("a quota needs root: %w", err)
		}
		s.cgroup = dir
		return os.WriteFile(filepath.Join(dir, file), []byte(limit), 0)
	case crowded:
		for range 2 * runtime.NumCPU() {
			hog, err := bench.Start(s.ctx, exec.Command("sh", "-c", "while :; do :; done"))
			if err != nil {
				return err
			}
			s.hogs = append(s.hogs, hog)
		}
	}
	return nil
}

// launcher returns the start of a command that is under the condition from its first
// instruction, so that the runtime and the library see it as they start.
func (s *stage) launcher() []string {
	switch s.cell.condition {
	case oneCore:
		return []string{"/usr/bin/env", "taskset", "-c", strconv.Itoa(firstCores()[0])}
	case oneProc:
		return []string{"/usr/bin/env", "GOMAXPROCS=1"}
	case quota:
		return []string{"/bin/sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, s.cgroup}
	}
	return nil
}
