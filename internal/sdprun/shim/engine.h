// What the shim and the engine share. The engine's functions are never called from a
// handler that has interrupted one, and none of them waits for the program's peer for long.
#ifndef SDPRUN_ENGINE_H
#define SDPRUN_ENGINE_H

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

enum {
	// Descriptors from here on stay on TCP.
	SDPRUN_LIMIT = 1 << 16,

	// A result that sends the call on to the kernel. Other negative ones are errors.
	SDPRUN_NOT_OURS = -5000,
};

struct sdprun_descriptors {
	uint32_t netpoll;         // the epoll set of Go's runtime
	bool owned[SDPRUN_LIMIT]; // by the engine
};

// A connection that the shim has counted from its first byte.
struct sdprun_connection {
	int fd;
	bool dialed;
	uint64_t cookie, read, written, calls;
};

// How the engine is to let go of a connection.
enum sdprun_end {
	SDPRUN_CLOSE,      // the socket is about to be closed
	SDPRUN_CLOSE_COPY, // likewise, but a child may have it too
	SDPRUN_RELEASE,    // the socket lives on, as the whole of the stream
};

// A thread of the program.
struct sdprun_waiter {
	int id;
	int ear;         // readable when a link may be, once the waiter has been armed; or -1
	int signals;     // a signalfd for the shim; or -1
	uint32_t asleep; // set by arming, and cleared by the shim
	bool rung;       // the ear was readable
	unsigned hot;    // the links on which bytes may come, at the last look
};

// A child sends this to the engine of its parent, with a socket that the engine closes when
// it has released the connection.
struct sdprun_claim {
	uint64_t fd, cookie;
};

#endif
