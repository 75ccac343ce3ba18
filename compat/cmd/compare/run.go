//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"
)

// patience is how much longer than planned a measurement may take.
const patience = 30 * time.Second

// A plan says how rows are measured.
type plan struct {
	only    []contender
	rounds  int
	time    time.Duration
	profile string // prefix of CPU profiles, or empty
}

// run measures r. In each round every contender runs once, in a new pair of
// processes, and a different one goes first. One that fails is dropped from
// the row, with its reason.
func (p plan) run(ctx context.Context, r row) rowResult {
	result := rowResult{Name: r.name}
	for _, l := range r.lines {
		result.Lines = append(result.Lines, lineResult{
			Title: l.title, Unit: l.figure.unit(), Targets: l.targets, Rounds: map[contender][]float64{},
		})
	}
	field := slices.DeleteFunc(slices.Clone(r.contenders), func(c contender) bool { return !slices.Contains(p.only, c) })
	dropped := map[contender]bool{}
	for round := range p.rounds {
		for i := range field {
			c := field[(i+round)%len(field)]
			if dropped[c] {
				continue
			}
			got, err := p.measure(ctx, r, c, round)
			if err != nil {
				dropped[c] = true
				result.Gaps = append(result.Gaps, gap{c, err.Error(), !errors.As(err, new(unavailable))})
			}
			for k, l := range r.lines {
				if rounds := result.Lines[k].Rounds; err != nil {
					delete(rounds, c)
				} else {
					rounds[c] = append(rounds[c], got[l.figure])
				}
			}
		}
	}
	return result
}

func (p plan) measure(ctx context.Context, r row, c contender, round int) (got figures, err error) {
	j := job{Contender: c, Workload: r.workload, Time: p.time}
	if r.long {
		j.Time *= 2
	}
	ctx, cancel := context.WithTimeoutCause(ctx, 3*j.Time+patience, errors.New("it did not finish in time"))
	defer cancel()
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()
	if (c == ucx || c == hardware) && runtime.NumCPU() < 2 {
		return nil, unavailable{errors.New("it spins without pause, which takes two cores")}
	}
	if c == ucx {
		return measureUCX(ctx, j.Workload, j.Time)
	}

	s, err := newStage(ctx, r.condition)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	if c == hardware {
		if s.segment, err = newSegmentFile(); err != nil {
			return nil, unavailable{err}
		}
	}
	spawn := func(as role) (*process, error) {
		j.Role = as
		if p.profile != "" {
			j.Profile = fmt.Sprintf("%s.%s.%s.%s.%d.pprof", p.profile, r.name, c, as, round+1)
		}
		return s.spawn(ctx, j)
	}

	server, err := spawn(roleServer)
	if err != nil {
		return nil, err
	}
	defer server.kill()
	if err := server.receive(&j.Server); err != nil {
		return nil, fmt.Errorf("server: %w", err)
	}
	client, err := spawn(roleClient)
	if err != nil {
		return nil, err
	}
	defer client.kill()
	if err := client.receive(&got); err != nil {
		return nil, fmt.Errorf("client: %w; server: %w", err, server.explain(errors.New("no complaint")))
	}
	return got, errors.Join(client.stop(), server.stop())
}
