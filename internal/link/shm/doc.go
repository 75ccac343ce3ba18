// Package shm is the link between two processes on one Linux host. The bytes
// that it puts in memory and on its socket are in docs/protocol.md.
//
// A dialing process and a listener share one trunk: a Unix socket, which
// passes descriptors, rings the doorbell and brings news of death, and sealed
// memfd segments that only those two map. A connection is a slot in a segment
// and has no descriptor. Each direction of a slot has a ring of cells, one for
// each message, and a ring of bytes for messages too long for a cell.
//
// # Waking
//
// A writer publishes a cell and then loads the reader's armed word. A reader
// sets that word and then looks at the cell. Both are sequentially consistent,
// so one of them sees the other. Only for an armed reader does the writer set a
// bit in the peer's ready set, and only if the peer's poller has in the same way
// said that it sleeps does it ring the doorbell. One reader on each side may
// instead sleep on a second socket, the direct bell, which spares it the hop
// from the trunk's goroutine.
//
// An end with many processors splits the segments into lanes, each with its own
// ready set and its own poller.
//
// So a message to a reader that is busy or spinning writes no cache line that other
// connections write. One to a parked reader writes its lane's ready word, and one to a
// sleeping reader also the lane's sleeping word, and takes the socket's lock.
//
// A doorbell that comes late for several links wakes each when the one before it waits
// again. Woken together, they would queue behind a goroutine that only computes.
//
// # Memory
//
// A writer starts with minRing of its ring, and takes more as its messages and the
// process's budget allow. Once it sleeps on a full ring, it is woken when three quarters
// are free. If the reader took all of it meanwhile, the writer borrows a wide ring. A link
// that has been quiet for a second, and whose peer has taken what it wrote, gives back its
// pages. A direct one keeps one each way until it is dormant. A trunk outlives its listener
// while it has links. A dial in a testing/synctest bubble gets a trunk of its own.
//
// # Locking
//
// A lane's entry comes first, then the engine's lock, Dialer.growing and trunk.mu.
// A message takes none of this package's locks.
//
// # Trust
//
// The peer can write anything anywhere in a segment at any time. Cursors are
// private. A shared word is loaded once, and is masked or checked before it
// becomes an offset, so the worst that a peer can do is garble or stall its own
// connections. Seals keep the mapping from shrinking under us.
package shm
