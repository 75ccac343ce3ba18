package move

import "slices"

// This file models what lies around two machines: the anchor, the link, and the
// part of package stream that carries out actions. The program's bytes are numbered
// from 1, so a byte is its own offset.

// A token is a byte, a header or a FIN on the anchor, or a message on the link.
type token struct {
	kind tokenKind
	n    int8
}

type tokenKind uint8

const (
	data tokenKind = iota
	header
	fin
	noteReady
	noteRecall
	noteUp
	noteDown
	noteBack
	noteYield
	fetchRequest
	fetchReply
	farewell
)

// queue is comparable, as all of a world must be.
type queue struct {
	len   uint8
	items [9]token
}

func (q *queue) push(t token) { q.items[q.len] = t; q.len++ }
func (q *queue) all() []token { return q.items[:q.len] }
func (q *queue) empty() bool  { return q.len == 0 }

func (q *queue) pop() token {
	t := q.items[0]
	copy(q.items[:], q.items[1:])
	q.len--
	q.items[len(q.items)-1] = token{}
	return t
}

func (q *queue) has(kind tokenKind) bool {
	return slices.ContainsFunc(q.all(), func(t token) bool { return t.kind == kind })
}

// call is where a Write is.
type call uint8

const (
	idle      call = iota
	checked        // it has found the fast path open
	committed      // its byte is on the link
	settling       // it has found the link closed to it, with its byte counted
	passing        // it is in the anchor's Write
)

// holder is who has a socket.
type holder uint8

const (
	library holder = iota
	filing         // the library, inside File
	heir           // a program that uses the descriptor alone
	nobody
)

type verdict uint8

const (
	undecided verdict = iota
	sawEOF
	sawError
)

// end is a process, its socket and its end of the link.
type end struct {
	m Machine
	surroundings
}

// surroundings has only fields of one byte, as has shared.
type surroundings struct {
	holder holder
	dead   bool
	copied bool // its Close leaves an heir

	// The program.
	call               call
	attempted, written int8 // bytes that it has given to Write, and that Write has accepted
	read               int8
	verdict            verdict

	// The anchor.
	unsent, arrived         queue
	anchorSent, anchorTaken int8
	owed                    queue
	finSent, gotFIN         bool

	// The link.
	gateOpen        bool
	down            bool  // nothing more arrives
	flying          queue // to the peer
	awaitsAck       bool  // for something that has arrived
	sent, confirmed int8  // bytes
	lastSent        int8
	notes, unread   queue
	received, had   int8
	parted          bool
	dropped         int8 // by a raw reader, of this run
	revoked         bool // it can claim no more of them

	mustSeeError bool
}

// world is the whole state.
type world struct {
	ends [2]end
	shared
	wrong string // what has just gone wrong
}

type shared struct {
	reset   bool // the anchor has been
	severed bool // the link carries nothing more

	// What the bounds still allow.
	bounds

	// These mark the cases in which package move promises less than TCP.
	mayReset    bool
	mayStayDark bool
}

// side is one end of a world, as its steps see it.
type side struct {
	*world
	*end
	peer *end
	s    *scenario
}

func (x side) other() side { return side{x.world, x.peer, x.end, x.s} }

func (x side) feed(kind Kind, n int) {
	var a Actions
	x.m, a = x.s.step(x.m, Event{kind, n})
	x.carryOut(a)
	if x.m.MayRelease() && kind != Released {
		x.feed(Released, 0)
	}
}

func (x side) carryOut(a Actions) {
	if a&StopWrites != 0 {
		x.gateOpen = false
	}
	if a&SendDown != 0 {
		x.send(token{noteDown, map[bool]int8{true: 1}[x.m.Out.TakesBack]})
	}
	if a&DropUnread != 0 {
		x.dropped, x.unread = int8(x.unread.len), queue{}
	}
	if a&Fetch != 0 && x.s.remote {
		x.send(token{fetchRequest, 0})
	} else if a&Fetch != 0 {
		x.peer.revoked = x.s.claims
		defer x.feed(Fetched, x.owe(int8(x.peer.unread.len)+x.peer.dropped))
	}
	if a&SendBack != 0 {
		x.send(token{noteBack, int8(x.owed.len)})
	}
	if a&AddHeader != 0 {
		bytes := x.owed
		x.owed = queue{}
		x.owed.push(token{header, x.sent - int8(bytes.len)})
		for _, t := range bytes.all() {
			x.owed.push(t)
		}
	}
	if a&DropOwed != 0 || a&Break != 0 {
		x.owed = queue{}
	}
	if a&SendYield != 0 {
		x.send(token{noteYield, 0})
	}
	if a&SendRecall != 0 {
		x.send(token{noteRecall, 0})
	}
	if a&SendFIN != 0 {
		x.sendFIN()
	}
	if a&CutLink != 0 {
		x.down = true
	}
	if a&PartLink != 0 {
		x.send(token{farewell, x.received})
		x.down, x.parted = x.down || !x.s.remote, x.parted || !x.s.remote
	}
	if a&Blame != 0 {
		x.wrong = "an honest peer is blamed"
	}
	if a&ResetAnchor != 0 {
		x.dissolve()
	}
	if a&CloseAnchor != 0 {
		x.letGo()
	}
}

// owe makes the link's last n bytes the ones that are owed.
func (x side) owe(n int8) int {
	for b := x.lastSent - n + 1; b <= x.lastSent; b++ {
		x.owed.push(token{data, b})
	}
	return int(n)
}

func (x side) send(t token) {
	switch {
	case x.down:
	case x.s.remote:
		x.flying.push(t)
	default:
		x.other().arrive(t)
	}
}

func (x side) arrive(t token) {
	switch {
	case x.down && x.s.remote:
	case t.kind == data:
		x.unread.push(t) // on shared memory even after the end, where its writer can find it
		if !x.down {
			x.received++
			x.had = x.received
		}
	case !x.down:
		x.notes.push(t)
	}
}

// visible is how many link bytes the program could read.
func (x side) visible() int {
	if !x.m.In.hasRun() {
		return 0
	}
	n := 0
	for _, t := range x.unread.all() {
		if x.s.remote || t.n <= x.peer.lastSent-(x.peer.sent-x.received) {
			n++
		}
	}
	return n
}

func (x side) allConfirmed() bool { return x.flying.empty() && !x.awaitsAck }

func (x side) toAnchor(t token) {
	x.anchorSent++
	if x.finSent {
		x.wrong = "bytes follow the FIN"
	} else if !x.reset {
		x.unsent.push(t)
	}
}

func (x side) sendFIN() {
	if !x.finSent && !x.reset {
		x.unsent.push(token{fin, 0})
	}
	x.finSent = true
}

func (x side) resetAnchor() {
	x.reset = true
	x.unsent, x.peer.unsent = queue{}, queue{}
}

// dissolve is a reset by the socket's own end, which forgets what has arrived.
func (x side) dissolve() {
	x.resetAnchor()
	x.arrived, x.gotFIN = queue{}, false
}

// letGo closes the library's descriptor.
func (x side) letGo() {
	x.owed = queue{}
	x.m = Machine{Life: Closed}
	if x.copied {
		x.holder = heir
		return
	}
	x.holder = nobody
	if !x.arrived.empty() {
		x.resetAnchor()
	}
	x.sendFIN()
}

// forget clears what no longer matters, so that states which differ only in that are one.
func (x side) forget() {
	if !x.flying.empty() && (x.severed || x.peer.down || x.peer.dead) {
		x.flying, x.awaitsAck = queue{}, true
	}
	if x.holder == nobody {
		x.arrived, x.verdict, x.mustSeeError = queue{}, undecided, false
	}
	if x.runs == 0 && !x.flying.has(noteUp) && !x.peer.notes.has(noteUp) || x.holder >= heir && x.peer.m.In.Phase != Inviting {
		x.anchorSent, x.peer.anchorTaken = 0, 0
	}
	if !x.m.In.Unsure && x.m.In.Phase != Inviting && !x.m.In.hasRun() {
		x.had = 0
	}
	if x.m.Link != NoLink {
		return
	}
	x.gateOpen, x.parted, x.awaitsAck, x.notes = false, false, false, queue{}
	if x.peer.m.Link == NoLink {
		x.sent, x.confirmed, x.lastSent, x.received, x.unread, x.flying = 0, 0, 0, 0, queue{}, queue{}
		x.down, x.severed = true, false
		if x.links == 0 {
			x.runs, x.recalls, x.retractions, x.faults = 0, 0, 0, 0
		}
	}
}

// takeNews gives the machine one thing that the link has to tell.
func (x side) takeNews() bool {
	switch {
	case x.m.Link != Live:
		return false
	case !x.notes.empty():
		x.takeMessage(x.notes.pop())
	case !x.down:
		return false
	case x.parted:
		x.feed(LinkParted, 0)
	case !x.s.remote && x.peer.dead && !x.peer.down && !x.peer.unread.empty():
		x.feed(PeerDiedUnread, 0)
	default:
		x.feed(LinkFailed, 0)
	}
	return true
}

func (x side) takeMessage(t token) {
	switch t.kind {
	case noteUp:
		x.feed(GotUp, int(t.n-x.anchorTaken))
	case fetchRequest:
		x.send(token{fetchReply, int8(x.unread.len)})
	case fetchReply:
		if x.m.Out.Phase == Fetching {
			x.feed(Fetched, x.owe(t.n))
		}
	case farewell:
		x.down, x.parted, x.confirmed = true, true, max(x.confirmed, t.n)
	default:
		x.feed([...]Kind{noteReady: GotReady, noteRecall: GotRecall, noteDown: GotDown, noteBack: GotBack, noteYield: GotYield}[t.kind], int(t.n))
	}
}

func (x side) takeAllNews() {
	for x.takeNews() {
	}
}

// tidy does one task that gives the program nothing.
func (x side) tidy() bool {
	task := x.s.next(x.m, x.visible())
	switch {
	case task == FinishRun:
		x.feed(Finished, 0)
	case task == Adopt:
		n := x.visible()
		x.unread = queue{}
		x.feed(Adopted, n)
	case task != Examine && task != Skip:
		return false
	case x.arrived.empty() && (x.gotFIN || x.reset):
		x.feed(AnchorEnded, 0)
	case x.arrived.empty():
		return false
	case task == Skip:
		x.fromAnchor()
		x.feed(Skipped, 1)
	case x.arrived.items[0].kind == header:
		x.feed(SawHeader, int(x.had-x.fromAnchor().n))
	default:
		x.feed(SawNoHeader, 0)
	}
	return true
}

func (x side) tidyAll() {
	for x.takeAllNews(); x.m.Life != Closed && x.tidy(); x.takeAllNews() {
	}
}

func (x side) fromAnchor() token {
	x.anchorTaken++
	return x.arrived.pop()
}
