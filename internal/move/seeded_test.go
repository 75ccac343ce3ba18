package move

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// forgetting is a machine that never asks for those actions.
func forgetting(actions Actions) func(*scenario) {
	return altering(func(_ Event, _ *Machine, a *Actions) { *a &^= actions })
}

// ignoring is a machine that an event of that kind leaves as it is.
func ignoring(kind Kind) func(*scenario) {
	return func(s *scenario) {
		s.step = func(m Machine, e Event) (Machine, Actions) {
			if e.Kind == kind {
				return m, 0
			}
			return m.Step(e)
		}
	}
}

func altering(alter func(Event, *Machine, *Actions)) func(*scenario) {
	return func(s *scenario) {
		s.step = func(m Machine, e Event) (Machine, Actions) {
			m, a := m.Step(e)
			alter(e, &m, &a)
			return m, a
		}
	}
}

// Each check of the exploration fails for a machine with the matching fault.
func TestSeededFaultsAreFound(t *testing.T) {
	if testenv.Race {
		t.Skip("the machine has no goroutines, and the race detector makes this ten times slower")
	}
	const local, remote = "local, the descriptor", "remote, a recall"
	for name, c := range map[string]struct {
		scenario, found string
		seed            func(*scenario)
	}{
		"repeats have no header": {remote, "a byte comes twice or out of order", forgetting(AddHeader)},
		"the run overtakes the anchor": {local, "a byte comes twice or out of order",
			altering(func(_ Event, m *Machine, _ *Actions) { m.In.Before = 0 })},
		"no header is expected": {remote, "a program reads a byte of ours",
			altering(func(_ Event, m *Machine, _ *Actions) { m.In.Unsure = false })},
		"Close drops unread bytes": {local, "a clean EOF hides a lost byte", forgetting(ResetAnchor)},
		"an exit never resets": {remote, "a clean EOF hides that the peer died with bytes unread",
			func(s *scenario) { s.resetsOnExit = func(Machine) bool { return false } }},
		"an exit always resets": {local, "the stream is reset where TCP would deliver",
			func(s *scenario) { s.resetsOnExit = func(Machine) bool { return true } }},
		"the FIN overtakes a debt": {local, "bytes follow the FIN", altering(func(e Event, _ *Machine, a *Actions) {
			if e.Kind == CloseWrite {
				*a |= SendFIN
			}
		})},
		"a raw reader's bytes stay": {"local, a raw reader", "a raw read would miss a byte",
			altering(func(_ Event, m *Machine, _ *Actions) { m.In.Raw, m.Out.Raw = false, false })},
		"a Write does not wait for a raw reader": {"local, a raw reader", "a raw read would miss a byte",
			func(s *scenario) { s.inStep = false }},
		"a raw reader claims nothing": {"local, a raw reader", "a byte comes twice or out of order",
			func(s *scenario) { s.claims = false }},
		"a Down that takes bytes back does not say so": {local, "an honest peer is blamed", func(s *scenario) {
			s.step = func(m Machine, e Event) (Machine, Actions) {
				if e.Kind == GotDown {
					e.N = 0
				}
				return m.Step(e)
			}
		}},
		"no run ends":               {local, "an honest peer is blamed", forgetting(SendDown)},
		"unread bytes stay":         {local, "the program's own epoll never wakes", forgetting(SendRecall)},
		"the anchor is not watched": {remote, "Read is stuck", ignoring(Stirred)},
		"a debt is never settled":   {local, "a call is stuck", ignoring(Flushed)},
		"Close does not finish":     {local, "Close is stuck", ignoring(Tidied)},
		"a link is kept":            {local, "a link that has ended is not released", ignoring(Released)},
		"a recall is asked for ever": {local, "the steps go round in a circle", altering(func(e Event, m *Machine, _ *Actions) {
			if e.Kind == Lay && m.In.Recall == Late {
				m.In.Recall = Asked
			}
		})},
	} {
		t.Run(name, func(t *testing.T) {
			s := scenarios[slices.IndexFunc(scenarios, func(s scenario) bool { return s.name == c.scenario })].shipped()
			c.seed(&s)
			s.lookFor = c.found
			_, err := explore(s)
			require.ErrorContains(t, err, c.found)
		})
	}
}
