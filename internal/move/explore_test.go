package move

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// A scenario is the bounds of one exploration, and the machine that it explores.
type scenario struct {
	name   string
	remote bool
	raw    int8    // 1 if the programs may read their descriptors at any time
	claims bool    // and a writer that takes bytes back stops the fast path
	inStep bool    // a Write waits for its reader
	bytes  [2]int8 // that each end may write

	bounds

	lookFor string // unless it is empty, a state with any other fault is a dead end

	step         func(Machine, Event) (Machine, Actions)
	next         func(Machine, int) Task
	resetsOnExit func(Machine) bool
}

// bounds are how often things may happen, in both directions together.
type bounds struct {
	runs        int8 // on the link
	recalls     int8 // of bytes that lie unread
	retractions int8
	whims       int8 // uses of the descriptor, and Writes that time out
	endings     int8 // by Close or exit; an exit within a Close is free
	faults      int8 // severed links
	links       int8
}

var scenarios = []scenario{
	{name: "local, three runs", bytes: [2]int8{3, 0}, bounds: bounds{runs: 3, recalls: 1, retractions: 1, endings: 1, links: 1}},
	{name: "local, the descriptor", bytes: [2]int8{2, 0}, bounds: bounds{runs: 1, recalls: 1, retractions: 1, whims: 1, endings: 2, links: 1}},
	{name: "local, both ways", bytes: [2]int8{1, 1}, bounds: bounds{runs: 2, retractions: 1, endings: 1, links: 1}},
	{name: "local, a raw reader", raw: 1, inStep: true, claims: true, bytes: [2]int8{2, 0}, bounds: bounds{runs: 2, recalls: 1, whims: 1, endings: 1, links: 1}},
	{name: "remote, three runs", remote: true, bytes: [2]int8{3, 0}, bounds: bounds{runs: 3, endings: 1, faults: 1, links: 1}},
	{name: "remote, a recall", remote: true, bytes: [2]int8{2, 0}, bounds: bounds{runs: 1, recalls: 1, retractions: 1, endings: 2, faults: 1, links: 1}},
	{name: "remote, the descriptor", remote: true, bytes: [2]int8{1, 0}, bounds: bounds{runs: 1, recalls: 1, whims: 1, endings: 2, faults: 1, links: 1}},
	{name: "remote, two links", remote: true, bytes: [2]int8{2, 0}, bounds: bounds{runs: 2, retractions: 1, endings: 1, faults: 1, links: 2}},
	{name: "remote, both ways", remote: true, bytes: [2]int8{1, 1}, bounds: bounds{runs: 1, endings: 1, faults: 1, links: 1}},
}

func (s scenario) shipped() scenario {
	s.step, s.next, s.resetsOnExit = Machine.Step, Machine.Next, Machine.ResetsOnExit
	return s
}

// A turn is a transition of one end.
type turn struct {
	*transition
	end int
}

// explorer visits every state that a scenario can reach, depth first.
type explorer struct {
	scenario
	seen  map[uint64]bool // true while the state is on the path
	path  []turn
	spare []*world // one for each depth
}

// explore returns the number of states, or the first fault and a short way to it.
func explore(s scenario) (states int, err error) {
	e := &explorer{scenario: s, seen: map[uint64]bool{}}
	wrong := e.visit(e.start())
	if wrong == "" {
		return len(e.seen), nil
	}
	e.shorten(wrong)
	var story strings.Builder
	for _, t := range e.path {
		fmt.Fprintf(&story, "%c: %s; ", 'A'+t.end, t.name)
	}
	w := e.replay(e.path)
	return len(e.seen), fmt.Errorf("%s, after\n%s\nA: %+v\nB: %+v", wrong, &story, w.ends[0].m, w.ends[1].m)
}

func (e *explorer) start() *world {
	w := &world{shared: shared{bounds: e.bounds}}
	e.side(w, 0).attach()
	e.side(w, 0).forget()
	e.side(w, 1).forget()
	return w
}

func (e *explorer) side(w *world, i int) side { return side{w, &w.ends[i], &w.ends[1-i], &e.scenario} }

// take reports whether t leads from w to another state, which it leaves in next.
func (e *explorer) take(t turn, w, next *world) bool {
	*next = *w
	if !t.do(e.side(next, t.end)) {
		return false
	}
	e.side(next, 0).forget()
	e.side(next, 1).forget()
	return *next != *w
}

func (e *explorer) visit(w *world) (wrong string) {
	key := w.key()
	if onPath, seen := e.seen[key]; onPath {
		return "the steps go round in a circle"
	} else if seen {
		return ""
	}
	e.seen[key] = true
	depth := len(e.path)
	if depth == len(e.spare) {
		e.spare = append(e.spare, new(world))
	}
	next := e.spare[depth]
	switch wrong := e.check(w, next); {
	case wrong == "":
	case e.lookFor == "" || wrong == e.lookFor:
		return wrong
	default:
		e.seen[key] = false
		return ""
	}
	for _, transitions := range [...][]transition{inevitable, optional} {
		for i := range 2 * len(transitions) {
			if t := (turn{&transitions[i/2], i % 2}); e.take(t, w, next) {
				e.path = append(e.path, t)
				if wrong := e.visit(next); wrong != "" {
					return wrong
				}
				e.path = e.path[:depth]
			}
		}
	}
	e.seen[key] = false
	return ""
}

func (e *explorer) check(w, scratch *world) string {
	if wrong := cmp.Or(e.side(w, 0).checkAlways(), e.side(w, 1).checkAlways()); wrong != "" {
		return wrong
	}
	for i := range 2 * len(inevitable) {
		if e.take(turn{&inevitable[i/2], i % 2}, w, scratch) {
			return ""
		}
	}
	for i := range w.ends {
		*scratch = *w
		if wrong := e.side(scratch, i).checkAtRest(); wrong != "" {
			return wrong
		}
	}
	return ""
}

// replay takes those turns of path that can be taken.
func (e *explorer) replay(path []turn) *world {
	w, next := e.start(), new(world)
	for _, t := range path {
		if e.take(t, w, next) {
			w, next = next, w
		}
	}
	return w
}

// shorten drops the turns without which the same thing goes wrong.
func (e *explorer) shorten(wrong string) {
	for i := len(e.path) - 1; i >= 0; i-- {
		if shorter := slices.Delete(slices.Clone(e.path), i, i+1); e.check(e.replay(shorter), new(world)) == wrong {
			e.path, i = shorter, len(shorter)
		}
	}
}

// checkAlways holds in every state.
func (x side) checkAlways() string {
	// TCP resets a connection if either end has let go with bytes still to read.
	tcpMayReset := x.other().hasLetGo() && x.attempted > x.peer.read || x.hasLetGo() && x.peer.attempted > x.read
	// One that follows the FIN of a peer that has let go costs nothing.
	harmless := x.gotFIN && x.other().hasLetGo()
	switch {
	case x.wrong != "":
		return x.wrong
	case x.verdict == sawEOF && x.read < x.peer.written:
		return "a clean EOF hides a lost byte"
	case x.verdict == sawEOF && x.mustSeeError && x.m.Life == Open:
		return "a clean EOF hides that the peer died with bytes unread"
	case (x.m.Broken || x.reset && !harmless) && !x.hasLetGo() && !tcpMayReset && !x.mayReset:
		return "the stream is reset where TCP would deliver"
	case x.s.raw == 1 && !x.hasLetGo() && x.anchorIsAhead():
		return "a raw read would miss a byte"
	}
	return ""
}

func (x side) anchorIsAhead() bool {
	if x.arrived.empty() {
		return x.gotFIN && x.read < x.peer.written
	}
	return x.arrived.items[0].n > x.read+1
}

func (x side) hasLetGo() bool { return x.dead || x.m.Life != Open && !x.copied }

// checkAtRest holds once nothing more happens unless a program does something.
func (x side) checkAtRest() string {
	readable := !x.arrived.empty() || x.gotFIN || x.reset
	due := x.read < x.peer.written || x.peer.holder == nobody || x.peer.m.Out.End != Writing || x.reset
	switch {
	case x.holder == nobody:
	case x.call != idle || x.holder == filing:
		return "a call is stuck"
	case x.holder == library && x.m.Life != Open:
		return "Close is stuck"
	case x.holder == library && x.m.Link > Live && x.visible() == 0:
		return "a link that has ended is not released"
	case x.verdict != undecided || !due:
	case !readable && !x.mayStayDark && (x.recalls > 0 || x.m.In.Recall != NotAsked) && x.m.Link == Live:
		return "the program's own epoll never wakes"
	case !x.readByte():
		return "Read is stuck"
	}
	return ""
}

func TestEveryInterleaving(t *testing.T) {
	if testenv.Race {
		t.Skip("the machine has no goroutines, and the race detector makes this ten times slower")
	}
	for _, s := range scenarios {
		t.Run(s.name, func(t *testing.T) {
			states, err := explore(s.shipped())
			require.NoError(t, err)
			t.Log(states, "states")
		})
	}
}
