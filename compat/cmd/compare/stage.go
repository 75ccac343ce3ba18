//go:build linux

package main

import (
	"context"
	"errors"
	"os"
	"runtime"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// unavailable marks a measurement that this machine cannot make. It is
// reported, but is no failure.
type unavailable struct{ error }

// A stage starts children under a condition.
type stage struct {
	condition condition
	group     *cgroup
	hogs      []*bench.Peer
	segment   *os.File // passed to the children, if set
}

func newStage(ctx context.Context, c condition) (s *stage, err error) {
	s = &stage{condition: c}
	switch c {
	case quota:
		s.group, err = newCgroup(halfACore)
	case smallServer:
		s.group, err = newCgroup(littleMemory)
	case crowded:
		for range 2 * runtime.NumCPU() {
			p, err := s.spawn(ctx, job{Role: roleHog})
			if err == nil {
				s.hogs = append(s.hogs, p)
				err = p.Receive(new(any))
			}
			if err != nil {
				return nil, errors.Join(err, s.close())
			}
		}
	}
	if err != nil {
		return nil, unavailable{err}
	}
	return s, nil
}

// close must follow the end of the children.
func (s *stage) close() error {
	for _, p := range s.hogs {
		p.Kill()
	}
	if s.segment != nil {
		s.segment.Close()
	}
	if s.group != nil {
		return s.group.remove()
	}
	return nil
}

// spawn starts a child that is under the condition from its first instruction,
// so that the runtime and the library see it as they start.
func (s *stage) spawn(ctx context.Context, j job) (p *bench.Peer, err error) {
	cmd, err := bench.Command(j)
	if err != nil {
		return nil, err
	}
	if s.segment != nil {
		cmd.ExtraFiles = []*os.File{s.segment}
	}
	switch {
	case s.condition == quota, s.condition == smallServer && j.Role == roleServer:
		s.group.enclose(cmd)
	case s.condition == oneProc:
		cmd.Env = append(cmd.Env, "GOMAXPROCS=1")
	case s.condition == oneCore:
		cores, err := firstCores()
		if err != nil {
			return nil, err
		}
		bindErr := onCore(cores[0], func() { p, err = bench.Start(ctx, cmd) })
		return p, errors.Join(err, bindErr)
	}
	return bench.Start(ctx, cmd)
}
