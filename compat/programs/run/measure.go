//go:build linux

package main

import (
	"cmp"
	"fmt"

	"github.com/sdpnet/sdpnet/compat/programs/internal/work"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// figures holds a value for each round.
type figures struct{ rate, cpu []float64 }

// measure prints the rows of p. The two builds take turns in each round, because
// the speed of a machine drifts.
func measure(p program) error {
	return with(p, plain, func(baseline *site) error {
		return with(p, hooked, func(ours *site) error {
			for _, order := range p.rows {
				order.Duration = *duration
				sites, all := [2]*site{baseline, ours}, [2]figures{}
				for round := range 1 + *rounds {
					if round == 1 {
						all = [2]figures{} // the first was to warm up
					}
					for turn := range sites {
						i := (round + turn) % len(sites)
						if err := all[i].add(sites[i], order); err != nil {
							return err
						}
					}
				}
				rate, rateErr := cells(bench.PerSecond, all[0].rate, all[1].rate)
				cpu, cpuErr := cells(bench.Nanoseconds, all[0].cpu, all[1].cpu)
				if err := cmp.Or(rateErr, cpuErr, ours.checkOnSHM()); err != nil {
					return err
				}
				fmt.Printf("| %s %s, %d at a time | %s | %s |\n", p.name, order.Operation, order.Callers, rate, cpu)
			}
			if p.name == "pingpong" {
				return baseline.checkOnSHM()
			}
			return nil
		})
	})
}

func (f *figures) add(s *site, order work.Order) error {
	before, beforeErr := s.cpuTime()
	result, err := s.do(order)
	after, afterErr := s.cpuTime()
	f.rate = append(f.rate, float64(result.Operations)/result.Elapsed.Seconds())
	f.cpu = append(f.cpu, float64(after-before)/float64(result.Operations))
	return cmp.Or(err, beforeErr, afterErr)
}

func cells(unit bench.Unit, baseline, ours []float64) (string, error) {
	gain, err := unit.Speedup(ours, baseline)
	return fmt.Sprintf("%s | %s | %s", unit.Format(bench.Median(baseline)), unit.Format(bench.Median(ours)), bench.FormatRatio(gain)), err
}

// checkOnSHM fails unless each process has had most of its bytes on shared memory.
func (s *site) checkOnSHM() error {
	traffic, err := s.traffic()
	for i, t := range traffic {
		if t.SHM <= 4*t.TCP {
			return fmt.Errorf("%s has %d bytes on shm and %d on tcp", s.processes[i].name, t.SHM, t.TCP)
		}
	}
	return err
}
