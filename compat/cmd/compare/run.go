//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const (
	// patience is how much longer than planned a measurement may take. Most of
	// it is for starting 2,000 processes.
	patience = 2 * time.Minute

	// nearlyAll is the share of bytes from which a row counts as shared memory's.
	nearlyAll = 0.999
)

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
	result := rowResult{Name: r.name, Table: r.table, Distances: map[contender][][2]float64{}}
	for _, l := range r.lines {
		result.Lines = append(result.Lines, lineResult{
			Title: l.title, Unit: l.figure.unit(), Targets: l.targets, Limit: l.limit, Rounds: map[contender][]float64{},
		})
	}
	field := slices.DeleteFunc(slices.Clone(r.contenders), func(c contender) bool { return !slices.Contains(p.only, c) })
	for round := range min(p.rounds, cmp.Or(r.maxRounds, p.rounds)) {
		for i := range field {
			c := field[(i+round)%len(field)]
			if slices.ContainsFunc(result.Gaps, func(g gap) bool { return g.Contender == c }) {
				continue
			}
			before, beforeErr := coreDistance()
			got, err := p.measure(ctx, r, c, round)
			after, afterErr := coreDistance()
			if err := errors.Join(err, beforeErr, afterErr); err != nil {
				result.drop(c, err)
				continue
			}
			result.Distances[c] = append(result.Distances[c], [2]float64{before, after})
			if share, ok := got[sharedShare]; ok {
				result.Shared = append(result.Shared, share)
			}
			for k, l := range r.lines {
				result.Lines[k].Rounds[c] = append(result.Lines[k].Rounds[c], got[l.figure])
			}
		}
	}
	return result
}

func (row *rowResult) drop(c contender, why error) {
	row.Gaps = append(row.Gaps, gap{c, why.Error(), !errors.As(why, new(unavailable))})
	delete(row.Distances, c)
	for _, l := range row.Lines {
		delete(l.Rounds, c)
	}
}

func (p plan) measure(ctx context.Context, r row, c contender, round int) (got figures, err error) {
	j := job{Contender: c, Workload: r.workload, Time: p.time * time.Duration(max(r.stretch, 1))}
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
	spawn := func(as role) (*bench.Peer, error) {
		j.Role = as
		if p.profile != "" {
			j.Profile = fmt.Sprintf("%s.%s.%s.%s.%d.pprof", p.profile, r.name, c, as, round+1)
		}
		return s.spawn(ctx, j)
	}

	var server *bench.Peer
	if c != none {
		if server, err = spawn(roleServer); err != nil {
			return nil, err
		}
		defer server.Kill()
		if err := server.Receive(&j.Server); err != nil {
			return nil, fmt.Errorf("server: %w", err)
		}
	}
	client, err := spawn(roleClient)
	if err != nil {
		return nil, err
	}
	defer client.Kill()
	if err = client.Receive(&got); err == nil {
		err = client.Stop()
	}
	if err != nil {
		err = fmt.Errorf("client: %w", err)
	}
	if server != nil {
		if serverErr := server.Stop(); serverErr != nil {
			err = errors.Join(err, fmt.Errorf("server: %w", serverErr))
		}
	}
	switch {
	case err != nil:
		return nil, err
	case c == shm && !r.mayUseTCP && got[sharedShare] < nearlyAll:
		return nil, fmt.Errorf("only %.1f%% of the measured bytes took shared memory", 100*got[sharedShare])
	case r.condition == smallServer:
		got[serverPeak], err = s.group.peakMemory()
	}
	return got, err
}
