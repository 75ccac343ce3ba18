//go:build linux

package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// A state says how far apart the host had put the two cores.
type state string

const (
	near state = "near" // they share a cache
	far  state = "far"
)

var states = []state{near, far}

// farFactor is how many times the near distance a far one is at least.
const farFactor = 1.8

// distances returns every reading of [coreDistance], in order of size.
func (r results) distances() []float64 {
	var all []float64
	for _, row := range r.Rows {
		for _, rounds := range row.Distances {
			for _, d := range rounds {
				all = append(all, d[:]...)
			}
		}
	}
	slices.Sort(all)
	return slices.DeleteFunc(all, func(d float64) bool { return d == 0 })
}

// farFrom returns the least distance that counts as far, or infinity if the
// host kept to one state. It sets aside the lowest and highest twentieth of the
// readings, so that a stray one makes no state.
func (r results) farFrom() float64 {
	all := r.distances()
	if stray := len(all) / 20; len(all) > 0 && all[len(all)-1-stray] >= farFactor*all[stray] {
		return math.Sqrt(all[stray] * all[len(all)-1-stray])
	}
	return math.Inf(1)
}

// describeStates says which states the host was in.
func (r results) describeStates() string {
	const lead = "A cache line's round trip between the cores took "
	all := r.distances()
	span := func(d []float64) string {
		return fmt.Sprintf("%.0f ns (%.0f to %.0f)", bench.Median(d), d[0], d[len(d)-1])
	}
	switch i, _ := slices.BinarySearch(all, r.farFrom()); {
	case len(all) == 0:
		return "The distance between the cores was not measured."
	case i == len(all):
		return lead + span(all) + ": the host kept to one state."
	default:
		return lead + span(all[:i]) + " when they were near, and " + span(all[i:]) + " when far."
	}
}

// within returns l with only those rounds of shm and c before and after which
// the host was in state s.
func (row rowResult) within(l lineResult, c contender, s state, farFrom float64) lineResult {
	held := func(c contender, round int) bool {
		return round < len(row.Distances[c]) &&
			!slices.ContainsFunc(row.Distances[c][round][:], func(d float64) bool { return d == 0 || (d >= farFrom) != (s == far) })
	}
	all := l.Rounds
	l.Rounds = map[contender][]float64{}
	for round := range all[shm] {
		if held(shm, round) && held(c, round) {
			l.Rounds[shm] = append(l.Rounds[shm], all[shm][round])
			l.Rounds[c] = append(l.Rounds[c], all[c][round])
		}
	}
	return l
}
