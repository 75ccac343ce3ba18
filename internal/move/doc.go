// Package move decides which path carries each byte of an anchored stream, and how the
// stream ends. [Machine.Step] is a pure function from a state and an event to a state and
// actions. It has no locks, clocks, goroutines or I/O; package stream supplies those, and
// chooses among the moves that the machine allows.
//
// # Runs
//
// A direction is a sequence of runs, which alternate between the anchor and the link.
// Notes on the link give their order:
//
//	reader: Ready    "You may begin one run."
//	writer: Up       "My bytes on the anchor end here, and go on in the link."
//	writer: Down     "They end here, and go on in the anchor."
//	reader: Recall   "Begin none, end this one, and put what I have not read on the anchor."
//	writer: Back     "The run's last N bytes come again there."
//	writer: Yield    "My kernel has them, so you may drop yours."
//
// A Down can count as a Recall. A Write that goes on with the anchor asks for that, as the run's
// unread bytes could not go back behind its own.
//
// A raw reader's program may read its descriptor at any time, and says so in Ready. Each Down
// then counts as a Recall, so the anchor never has anything behind bytes that are unread.
// A Write to such a reader returns only once its bytes are read or on the anchor. The link lets
// either the reader or the writer have each byte, so the reader drops the rest at Down.
//
// A [Sender] goes through these phases:
//
//	OnAnchor -> OnLink -> Stopping -> Falling -> Left -> Passing -> OnAnchor
//	                         |                    |
//	                         |                 Fetching -> Backing
//	                         |                                |
//	                         +--- the link has failed --> Repeating -> OnAnchor
//
// And a [Receiver] through these, unless it stops for good at AtGap:
//
//	NoRun -> Inviting -> InRun -> RunOver -> NoRun
//
// A Close goes from Open through Leaving, Parting and perhaps Lingering to Closed. The
// FIN and the reset are always the anchor's.
//
// # What it takes on trust
//
// A link's peer has been proven before the link is attached, so a false claimant never
// reaches the machine. A message that a link has confirmed is given to the reader there,
// even if the link then fails, and is seen by a look that follows any later byte on the
// anchor. A Write returns only once its bytes are confirmed or owed. A header arrives whole.
//
// # Exploration
//
// TestEveryInterleaving visits every state of two machines, over models of the anchor, the
// link and package stream. Its steps are each call, a Write's check and commit, each timer
// at any time, late notes and bytes on either path, a severed link with or without its last
// acknowledgement, and an exit at any point. It checks that bytes come once and in order,
// that none is ours, that EOF is clean only if nothing was lost, that a reset comes only
// where TCP's could, that a program's own epoll wakes, that a raw reader's anchor skips
// no byte, and that nothing is stuck or kept.
//
// It covers 22.6 million states, within these bounds. An ending is a Close or an exit, a use
// is one of the descriptor or a Write that times out, and a fault ends the link. A recall is the
// reader's, and one after a plus sign a Down that counts as such.
//
//	link    bytes  runs  recalls  uses    endings  faults  links  million states
//	local   3      3     1 + 1            1               1      2.3
//	local   2      1     1 + 1    1       2               1      1.3
//	local   1 + 1  2     0 + 1            1               1      1.5
//	raw     2      2     1        1       1               1      1.0
//	remote  3      3                      1       1       1      2.2
//	remote  2      1     1 + 1            2       1       1      4.5
//	remote  1      1     1        1       2       1       1      4.7
//	remote  2      2     0 + 1            1       1       2      2.6
//	remote  1 + 1  1                      1       1       1      2.7
//
// Three cases end in a reset where TCP might have gone on: an heir's bytes cannot go back,
// a process exits while repeats of bytes that it has read are on their way, or it exits
// while a failed link's bytes are owed. Bytes that are unread when their link fails cannot
// go back, so package stream wakes the program itself, or gives the event Stranded.
package move
