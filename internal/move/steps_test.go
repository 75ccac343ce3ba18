package move

// A transition is a step that one end, its kernel or its adapter can take. do reports
// whether it could, and may spoil the world if not.
type transition struct {
	name string
	do   func(x side) bool
}

// inevitable are the steps that happen sooner or later without the programs.
var inevitable = []transition{
	{"the anchor delivers", side.deliverOnAnchor},
	{"the link delivers", side.deliverOnLink},
	{"the link's end shows", func(x side) bool { return (!x.s.remote || !x.allConfirmed() || x.m.In.Recall == Late) && x.noticeEnd() }},
	{"news is taken", running(func(x side) bool { return x.done(x.takeAllNews) })},
	{"it tidies", running(func(x side) bool { return x.done(x.tidyAll) })},
	{"the sender goes on", running(side.advanceSender)},
	{"the anchor is watched", running(side.watchAnchor)},
	{"a timer fires for the reader", running(side.readerTimer)},
	{"a timer fires for the writer", running(side.writerTimer)},
	{"Write goes on", running(side.continueWrite)},
	{"Close goes on", running(side.continueClose)},
	{"File returns", running(side.finishFile)},
}

// optional are the programs' calls, the policies' choices and the faults.
var optional = []transition{
	{"Write", side.write},
	{"Write rises", open(side.rise)},
	{"Write times out", running(side.timeOut)},
	{"Read", side.readByte},
	{"a raw read", open(side.readRaw)},
	{"Read invites", open(side.invite)},
	{"the writer leaves", open(func(x side) bool { return x.m.Out.Phase == OnLink && x.fed(Leave) })},
	{"a Write retracts", open(side.retract)},
	{"Control recalls", open(func(x side) bool { return !x.m.In.Plain() && spend(&x.whims) && x.fed(Recall) })},
	{"Control writes", open(side.writeInControl)},
	{"CloseWrite", open(func(x side) bool { return x.s.bytes[x.index()] > 0 && x.m.MayWrite() && x.fed(CloseWrite) })},
	{"File", open(func(x side) bool { return x.call == idle && spend(&x.whims) && x.beginFile() })},
	{"Close", open(func(x side) bool { return spend(&x.endings) && x.fed(Close) })},
	{"Close after Control", open(side.closeAfterControl)},
	{"Close after dup", open(func(x side) bool { x.copied = true; return x.closeAfterControl() })},
	{"the heir closes", func(x side) bool { return x.holder == heir && !x.finSent && x.done(x.sendFIN) }},
	{"the process exits", running(side.exit)},
	{"an idle link's end shows", side.noticeEnd},
	{"the link is severed", side.sever},
	{"the link delivers, and is severed before the acknowledgement", side.loseAcknowledgement},
	{"the link times out", func(x side) bool { return !x.allConfirmed() && !x.down && spend(&x.faults) && x.done(x.stopLink) }},
	{"a new link comes", side.attach},
}

func running(do func(side) bool) func(side) bool {
	return func(x side) bool { return !x.dead && x.holder <= filing && do(x) }
}

func open(do func(side) bool) func(side) bool {
	return func(x side) bool { return !x.dead && x.holder == library && x.m.Life == Open && do(x) }
}

func spend(budget *int8) bool {
	*budget--
	return *budget >= 0
}

func (x side) fed(kind Kind) bool { x.feed(kind, 0); return true }
func (x side) done(f func()) bool { f(); return true }
func (x side) left() int8         { return x.s.bytes[x.index()] - x.attempted }

func (x side) index() int {
	if x.end == &x.ends[0] {
		return 0
	}
	return 1
}

func (x side) deliverOnAnchor() bool {
	if x.unsent.empty() {
		return false
	}
	switch t := x.unsent.pop(); {
	case t.kind == fin:
		x.peer.gotFIN = true
	case x.peer.holder == nobody:
		x.resetAnchor()
	default:
		x.peer.arrived.push(t)
	}
	return true
}

// deliverOnLink acknowledges at once. A late acknowledgement is no different from a slow writer.
func (x side) deliverOnLink() bool {
	if !x.carry() {
		return false
	}
	if !x.down && !x.dead {
		x.awaitsAck, x.confirmed = false, x.peer.received
		x.down = x.m.Life == Parting && x.allConfirmed()
		x.parted = x.down
	}
	return true
}

func (x side) carry() bool {
	if x.flying.empty() || x.severed || x.peer.down || x.peer.dead {
		return false
	}
	x.other().arrive(x.flying.pop())
	x.awaitsAck = true
	return true
}

func (x side) loseAcknowledgement() bool {
	carried := x.carry()
	x.severed = true
	return carried && spend(&x.faults)
}

// noticeEnd is for a link that is severed, or that the peer has left.
func (x side) noticeEnd() bool {
	if x.dead || x.m.Link != Live || x.down || !x.severed && !x.peer.down && !x.peer.dead {
		return false
	}
	x.down = true
	return true
}

func (x side) stopLink() { x.down = true }

func (x side) sever() bool {
	if x.severed || x.index() != 0 {
		return false
	}
	x.severed = true
	return spend(&x.faults)
}

func (x side) attach() bool {
	if x.index() != 0 || !spend(&x.links) {
		return false
	}
	x.severed = false
	for _, y := range [...]side{x, x.other()} {
		if y.dead || y.holder != library || !y.m.MayAttach() {
			return false
		}
		y.down, y.parted, y.awaitsAck = false, false, false
		y.flying, y.notes, y.unread = queue{}, queue{}, queue{}
		y.sent, y.confirmed, y.received = 0, 0, 0
		y.feed(map[bool]Kind{false: AttachedLocal, true: AttachedRemote}[x.s.remote], 0)
	}
	return true
}

func (x side) advanceSender() bool {
	if x.m.Link == Live && (x.down || !x.notes.empty()) {
		return false // the news comes first
	}
	switch phase := x.m.Out.Phase; {
	case phase == Stopping && x.call != committed:
		x.feed(Stopped, x.owe(x.sent-x.confirmed))
	case (phase == Falling || phase == Backing) && x.allConfirmed() && !x.down:
		x.feed(Confirmed, 0)
	case phase == Repeating && x.owed.empty():
		x.feed(Flushed, 0)
	case phase == Repeating:
		x.toAnchor(x.owed.pop())
	default:
		return false
	}
	return true
}

func (x side) watchAnchor() bool {
	stirred := int(x.arrived.len) > x.m.In.Before || x.gotFIN
	switch x.takeAllNews(); {
	case x.m.Broken && x.arrived.empty() && !x.reset:
		x.dissolve()
	case x.reset:
		x.feed(AnchorFailed, 0)
	case stirred && x.m.In.Phase == InRun && (int(x.arrived.len) > x.m.In.Before || x.gotFIN):
		x.feed(Stirred, 0)
	default:
		return false
	}
	return true
}

func (x side) readerTimer() bool {
	if x.m.In.Recall == Asked {
		return x.fed(Overdue)
	}
	lying := x.m.Life == Open && x.visible() > 0 && int(x.arrived.len) <= x.m.In.Before
	return lying && (x.m.In.Recall != NotAsked || spend(&x.recalls)) && x.fed(Lay)
}

func (x side) writerTimer() bool {
	phase, leaves := x.m.Out.Phase, x.m.Life == Leaving || x.holder == filing
	switch {
	case phase == Fetching && (x.m.Out.End == Due || x.left() > 0):
		x.mayStayDark = x.mayStayDark || x.m.Out.End != Due // unless the Write has more bytes
	case (phase == Left || phase == Fetching) && leaves:
		x.mayStayDark = x.mayStayDark || !x.peer.unread.empty()
	case phase == Repeating && x.m.Life == Leaving && x.m.Out.Raw:
	case phase == OnLink && x.call == committed && x.s.inStep:
		return x.fed(Leave)
	default:
		return false
	}
	return x.fed(Impatient)
}

func (x side) write() bool {
	switch phase := x.m.Out.Phase; {
	case x.left() == 0 || x.call != idle || x.reset:
		return false
	case x.holder == heir && !x.finSent && x.attempted == x.written:
		x.writeRaw()
	case x.dead || x.holder != library || !x.m.MayWrite():
		return false
	case phase == OnLink:
		x.call = checked
	case phase == OnAnchor || phase == Left:
		x.call = passing
		x.feed(Pass, 0)
	default:
		return false
	}
	return true
}

func (x side) writeRaw() {
	x.attempted++
	x.written++
	x.toAnchor(token{data, x.written})
}

func (x side) writeInControl() bool {
	phase := x.m.Out.Phase
	if x.left() == 0 || x.call != idle || x.reset || !x.m.MayWrite() || phase != OnLink && phase != Left || !spend(&x.whims) {
		return false
	}
	if x.m.Link == Live && !x.allConfirmed() {
		return false // Control waits for that
	}
	x.writeRaw()
	return x.fed(Bypassed)
}

func (x side) rise() bool {
	if x.left() == 0 || x.call != idle || !x.m.MayRise() || x.down || !spend(&x.runs) {
		return false
	}
	x.send(token{noteUp, x.anchorSent})
	x.gateOpen = true
	return x.fed(Rose)
}

func (x side) retract() bool {
	return x.m.Out.Phase == OnLink && x.call == idle && x.left() > 0 && spend(&x.retractions) && x.fed(Retract)
}

func (x side) continueWrite() bool {
	switch x.call {
	case checked:
		return x.commit()
	case committed:
		if x.confirmed < x.sent && !x.down || x.s.inStep && x.gateOpen && !x.down && !x.peer.unread.empty() {
			return false
		}
		// After its commit a Write looks for a recall, which may have crossed it.
		if x.call = settling; x.gateOpen && !x.down && !x.notes.has(noteRecall) {
			x.call, x.written = idle, x.attempted
		}
	case settling:
		if x.takeAllNews(); x.m.Out.Owes() && x.m.Life == Open {
			return false
		}
		if x.call = idle; !x.m.Broken && !x.reset && x.m.Life == Open {
			x.written = x.attempted
		}
	case passing:
		x.call = idle
		if x.finSent || x.reset || x.m.Life != Open {
			return x.fed(Passed)
		}
		x.writeRaw()
		x.feed(Passed, 1)
	default:
		return false
	}
	return true
}

func (x side) commit() bool {
	switch {
	case !x.gateOpen || x.down:
		x.call = idle
		x.takeAllNews()
	case !x.allConfirmed() && (x.flying.has(noteUp) || x.awaitsAck):
		return false // no byte follows an Up that may be lost
	default:
		x.attempted++
		x.sent++
		x.call, x.lastSent = committed, x.attempted
		if x.send(token{data, x.attempted}); !x.s.remote {
			x.confirmed = x.sent
		}
	}
	return true
}

func (x side) timeOut() bool {
	switch {
	case x.call == passing && x.m.Out.Phase == Passing:
		x.feed(Passed, 0)
	case x.call == settling && x.m.Out.Phase == Repeating && x.m.Life == Open:
		x.written = x.attempted
		x.feed(Abandoned, 0)
	default:
		return false
	}
	x.call = idle
	return spend(&x.whims)
}

func (x side) invite() bool {
	if x.tidyAll(); !x.m.MayInvite() || x.other().left() == 0 || x.runs == 0 || x.down {
		return false
	}
	x.had, x.dropped, x.revoked = x.received, 0, false
	x.send(token{noteReady, x.s.raw})
	x.feed(Invited, int(x.s.raw))
	return true
}

// readByte is a Read that gives a byte, the end or an error without waiting.
func (x side) readByte() bool {
	switch {
	case x.verdict != undecided:
		return false
	case x.holder == heir:
		return x.readAnchor()
	case x.dead || x.holder != library || x.m.Life != Open:
		return false
	case x.m.In.Phase == InRun && x.m.In.Recall == NotAsked && !x.m.In.Lying && !x.revoked && x.s.next(x.m, 1) == ReadLink && x.visible() > 0:
		x.give(x.unread.pop()) // the fast path, which takes no news
		return true
	}
	x.tidyAll()
	switch task := x.s.next(x.m, x.visible()); {
	case task == ReadLink && x.visible() > 0:
		x.give(x.unread.pop())
		x.feed(TookLink, 0)
	case task == ReadAnchor && !x.arrived.empty():
		x.give(x.fromAnchor())
		x.feed(TookAnchor, 1)
	case x.m.Broken:
		x.verdict = sawError
	case task == ReadAnchor && !x.s.remote && x.m.Link == Live && x.peer.dead:
		return false // a FIN is not believed until the link has had a moment to tell of a death
	case task == ReadAnchor:
		return x.readAnchor()
	default:
		return false
	}
	return true
}

// readRaw takes no news. Package stream counts such reads before it relies on Before.
func (x side) readRaw() bool {
	if x.s.raw == 0 || x.arrived.empty() || x.m.In.Before > 0 || x.notes.has(noteUp) {
		return false
	}
	x.give(x.fromAnchor())
	return true
}

func (x side) readAnchor() bool {
	switch {
	case !x.arrived.empty():
		x.give(x.fromAnchor())
	case x.gotFIN:
		x.verdict = sawEOF
	case x.reset:
		x.verdict = sawError
	default:
		return false
	}
	return true
}

func (x side) give(t token) {
	if x.read++; t.kind != data {
		x.wrong = "a program reads a byte of ours"
	} else if t.n != x.read {
		x.wrong = "a byte comes twice or out of order"
	}
}

func (x side) beginFile() bool {
	x.holder = filing
	if x.s.raw == 1 {
		x.feed(Forsake, 0)
	}
	x.feed(Leave, 0)
	return x.fed(Recall)
}

func (x side) finishFile() bool {
	if x.holder != filing {
		return false
	}
	switch x.tidyAll(); {
	case x.m.AnchorIsStream() && x.m.Out.Phase == OnAnchor:
		x.copied, x.holder = true, library
		x.feed(Bypassed, 0)
		x.feed(CloseWithHeir, 0)
	case x.m.In.Recall != Asked && x.m.Out.Phase == OnAnchor:
		x.holder = library // it has failed
	default:
		return false
	}
	return true
}

func (x side) closeAfterControl() bool {
	return spend(&x.whims) && spend(&x.endings) && x.fed(CloseWithHeir)
}

func (x side) continueClose() bool {
	if x.m.Life < Parting || x.call != idle {
		return false
	}
	before := *x.end
	x.tidyAll()
	// Bytes that could not go back end an heir's stream with an error.
	x.mayReset = x.mayReset || x.m.Heir && x.m.Link != Live && !x.m.In.Plain()
	if x.feed(Tidied, 0); x.m.Life == Lingering && x.unsent.empty() {
		x.feed(GaveUp, 0)
	}
	return *x.end != before
}

func (x side) repeatsMayCome() bool {
	p := x.peer
	onTheirWay := p.unsent.has(header) || x.arrived.has(header) || x.m.In.Repeats > 0
	for _, t := range append(p.unsent.all(), x.arrived.all()...) {
		onTheirWay = onTheirWay || t.kind == data && t.n <= x.read
	}
	unconfirmed := p.confirmed < p.sent && (p.m.Out.Phase == OnLink || p.m.Out.Phase == Stopping)
	fetching := p.m.Out.Phase == Fetching && (p.notes.has(fetchReply) || x.flying.has(fetchReply) || !x.down && !x.severed)
	return onTheirWay || p.holder <= filing && (!p.owed.empty() || unconfirmed || fetching)
}

func (x side) exit() bool {
	if x.copied || x.m.Life == Open && !spend(&x.endings) {
		return false
	}
	// Repeats of bytes that it has read reset a process that has gone, and so does
	// a debt that nobody will pay.
	x.mayReset = x.mayReset || x.repeatsMayCome() || x.m.Out.Debt == Counted
	lay := !x.s.remote && x.s.raw == 0 || x.m.In.Lying
	x.peer.mustSeeError = lay && x.visible() > 0 && !x.finSent && x.m.Life == Open && x.peer.m.Link == Live && x.peer.verdict == undecided
	x.dead, x.call = true, idle
	if x.s.resetsOnExit(x.m) {
		x.resetAnchor()
	}
	x.letGo()
	return true
}
