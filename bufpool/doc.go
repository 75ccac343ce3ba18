// Package bufpool carves fixed buffers out of registered arenas, within a
// budget.
//
// An arena is up to 16 blocks of 68 KiB. A block in use is split into buffers
// of one size: 1, 4, 16 or 64 KiB, each plus a sixteenth for headers. An arena
// is added only when the others are used up, and one that has stayed empty for
// about a second is given back.
//
// Every buffer is all zeros when it is handed out, so that none can show a peer
// the bytes of another connection.
//
// # Budget
//
// A pool never holds more than 1 GiB, nor more than RLIMIT_MEMLOCK allows.
// Within that, what a connection cannot do without ([Essential]) has no limit
// of its own, and what only makes it faster has:
//
//	Receive  26 MiB, or a quarter of the memlock limit
//	Send      8 MiB, or an eighth of the memlock limit
//
// SDPNET_RDMA_BUFFER_MIB replaces the 34 MiB of those two. The largest buffers
// may take five eighths of their budget and the next seven eighths, so latecomers
// still get something.
//
// The package serves sdpnet's RDMA link. Programs need only package sdpnet.
package bufpool
