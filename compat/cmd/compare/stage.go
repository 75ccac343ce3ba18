//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"runtime"

	"golang.org/x/sys/unix"
)

// unavailable marks a measurement that this machine cannot make. It is
// reported, but is no failure.
type unavailable struct{ error }

// A stage starts children under a condition.
type stage struct {
	condition condition
	group     cgroup
	hogs      []*process
	segment   *os.File // passed to the children, if set
}

func newStage(ctx context.Context, c condition) (*stage, error) {
	s := &stage{condition: c}
	switch c {
	case quota:
		group, err := newCgroup()
		if err != nil {
			return nil, unavailable{err}
		}
		s.group = group
	case crowded:
		for range 2 * runtime.NumCPU() {
			p, err := s.spawn(ctx, job{Role: roleHog})
			if err == nil {
				s.hogs = append(s.hogs, p)
				err = p.receive(new(any))
			}
			if err != nil {
				return nil, errors.Join(err, s.close())
			}
		}
	}
	return s, nil
}

// close must follow the end of the children.
func (s *stage) close() error {
	for _, p := range s.hogs {
		p.kill()
	}
	if s.segment != nil {
		s.segment.Close()
	}
	if s.group != "" {
		return s.group.remove()
	}
	return nil
}

// spawn starts a child that is under the condition from its first instruction,
// so that the runtime and the library see it as they start.
func (s *stage) spawn(ctx context.Context, j job) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(j)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self)
	if s.condition == quota {
		cmd = s.group.command(self)
	}
	cmd.Env = append(os.Environ(), jobVar+"="+string(encoded))
	if s.segment != nil {
		cmd.ExtraFiles = []*os.File{s.segment}
	}
	switch s.condition {
	case oneProc:
		cmd.Env = append(cmd.Env, "GOMAXPROCS=1")
	case oneCore:
		// A child takes the affinity of the thread that starts it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		var all, one unix.CPUSet
		if err := unix.SchedGetaffinity(0, &all); err != nil {
			return nil, os.NewSyscallError("sched_getaffinity", err)
		}
		for cpu := 0; one.Count() == 0; cpu++ {
			if all.IsSet(cpu) {
				one.Set(cpu)
			}
		}
		if err := unix.SchedSetaffinity(0, &one); err != nil {
			return nil, os.NewSyscallError("sched_setaffinity", err)
		}
		defer func() { _ = unix.SchedSetaffinity(0, &all) }() // cannot fail: it held a moment ago
	}
	return start(ctx, cmd)
}
