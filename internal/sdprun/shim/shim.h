// The shim is what sdprun preloads. It marks and counts TCP connections, and gives a busy
// one to the engine, which it loads only then. It knows nothing of the protocol but the marks.
//
// A call that it does not understand releases the connection, which then is plain TCP. A
// call that it does not see is met by the kernel's counts, and by the rule that unread
// bytes go back to the socket.
//
// A signal that comes between enter and leave waits. So no handler runs on a stack of Go's
// or under a lock of ours, and a handler may itself use any socket.
#ifndef SDPRUN_SHIM_H
#define SDPRUN_SHIM_H

#define _GNU_SOURCE
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <unistd.h>

#include "engine.h"

#if !__GLIBC_PREREQ(2, 34)
#error "glibc is too old"
#endif

#define EXPORT __attribute__((visibility("default")))
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

#if __GLIBC_PREREQ(2, 35)
#define NEWER(X) X(epoll_pwait2)
#else
#define NEWER(X)
#endif

// The functions that the shim stands in front of, and calls.
#define INTERPOSED(X) \
	X(socket) X(listen) X(connect) X(accept4) X(shutdown) X(setsockopt) X(ioctl) X(fcntl) \
	X(close) X(close_range) X(closefrom) X(dup) X(dup2) X(dup3) X(fdopen) \
	X(read) X(readv) X(recvfrom) X(recvmsg) X(write) X(writev) X(sendto) X(sendmsg) X(sendfile) \
	X(splice) X(recvmmsg) X(sendmmsg) X(preadv2) X(pwritev2) X(syscall) \
	X(epoll_ctl) X(epoll_pwait) NEWER(X) X(poll) X(ppoll) X(select) X(pselect) \
	X(execve) X(execvpe) X(fexecve) X(posix_spawn) X(posix_spawnp) X(system) X(popen) \
	X(pthread_exit) X(backtrace) X(fopen) X(sigaction) X(signal) X(__sysv_signal)

#define POINTER_TO(name) __typeof__(name) *name;
extern struct real { INTERPOSED(POINTER_TO) } real;
void find_real(void);

// Another library's constructor may run before ours.
#define REAL(name) (real.name ? real.name : (find_real(), real.name))

enum state {
	PLAIN,
	LISTENING,
	COUNTED,   // its peer may be ours
	ADOPTED,   // by this process's engine
	INHERITED, // by the engine of a process that this one was forked from
};

// What the shim knows of a descriptor.
struct descriptor {
	_Atomic enum state state;
	bool dialed;
	bool greets;       // it is to be adopted before its first byte
	bool meets_shim;   // it was dialed to a listener that is under sdprun
	bool pinned;       // it was released, perhaps before it had a peer
	uint64_t cookie;   // of the socket
	unsigned children; // that the process had made before it

	atomic_uint calls, under_way;
	_Atomic uint64_t read, written;
	atomic_long held; // the error that ended a call which had a count to return
	unsigned closes;

	// A listener's: that it is ours, and that it is under sdprun.
	struct sign { int fd; uint64_t cookie; } signs[2];

	// Its place in an epoll set.
	bool watched;
	int set;
	unsigned set_closes;
	struct epoll_event event;

	// As an epoll set.
	atomic_bool has_adopted;
};

extern struct descriptor descriptors[SDPRUN_LIMIT];
extern atomic_int descriptors_used; // no later one has left PLAIN
extern atomic_int adopted_now;      // never fewer than there are

static inline bool in_range(int fd) { return fd >= 0 && fd < SDPRUN_LIMIT; }

// Is for a child whose fork has run no handlers, as clone's does. The engine must have started.
void notice_fork(void);

static inline enum state state_of(int fd) {
	if (!in_range(fd)) return PLAIN;
	if (descriptors[fd].state == ADOPTED) notice_fork();
	return descriptors[fd].state;
}

// The engine's functions. Those that return a long give a count, an error or SDPRUN_NOT_OURS.
extern struct engine {
	// Returns the socket for children's claims, or -1.
	int (*start)(const char *name, char **environment, struct sdprun_descriptors **);
	bool (*adopt)(const struct sdprun_connection *);
	void (*end)(int fd, enum sdprun_end);

	long (*receive)(int fd, const struct iovec *, bool peek);
	long (*send)(int fd, const struct iovec *, int count);
	long (*unread)(int fd);
	long (*shutdown)(int fd, bool read, bool write);

	// Follows epoll_ctl. With no event, the connection leaves its set.
	void (*watch)(int set, int fd, const struct epoll_event *);
	void (*forget_set)(int set);

	// The looks add the links' events to those that the kernel gave, and return the new count.
	void (*add_waiter)(struct sdprun_waiter *);
	int (*look_set)(struct sdprun_waiter *, bool arm, int set, struct epoll_event *, int have, int room);
	int (*look_list)(struct sdprun_waiter *, bool arm, struct pollfd *, int count);
} engine;

// engine.c

extern struct sdprun_descriptors *_Atomic engines_descriptors; // null until it runs
extern bool forked_from_engine;                                // so it must not be called
extern bool has_directory;                                     // SDPNET_RENDEZVOUS is set
extern bool eager;                                             // a test forces moves

static inline bool is_engines(int fd) { return engines_descriptors && in_range(fd) && engines_descriptors->owned[fd]; }

// Returns null if there is no memory. The engine must be running.
struct sdprun_waiter *this_waiter(void);
void adopt_if_due(int fd);
void keep_engine_in_reach(void);
bool engine_runs_here(void);
void abandon_engine(void);

// signals.c

struct visit {
	int errno_before;
};

void enter(struct visit *);
// Returns result, or else -1 with the error that it stands for in errno.
long leave(const struct visit *, long result);
// Reports whether a handler that we have not wrapped has interrupted a visit.
bool is_inside(void);
// Blocks every signal until leave, and returns the program's mask.
const sigset_t *hold_signals(void);
// Is ppoll within a visit, and lets handlers run. Returns a count or an error.
int poll_with_handlers(struct pollfd *, int count, const struct timespec *, const sigset_t *);

// process.c

extern atomic_uint children; // made so far
extern int claims;           // the socket to the engine, or -1
bool watch_for_forks(void);
void claim_inherited(int fd);
// Reports whether this is a child that shares our memory, but not our descriptors.
bool in_vfork(void);

// threads.c

// Follows the engine's start, with signals held.
void end_with_program(void);
// Returns how many threads of the engine's have taken sig, which may be zero.
int signal_engine(int sig);

// crash.c

extern atomic_int halted;
void resume_engine(void);

// io.c

bool has_unread(int fd);

// sockets.c

extern atomic_int dials_to_shims; // that are open
uint64_t cookie_of(int fd);
int lift(int fd);

// descriptors.c

// Puts a connection on TCP for good.
void release(int fd);
// Comes before a close, or follows one that we have missed.
void forget(int fd);

// wait.c

// Times are in nanoseconds. A busy thread makes a call in each BUSY.
enum { BUSY = 150000 };
int64_t now(void);

extern PER_THREAD unsigned calls_since_wait; // that have moved bytes

// Waits as a blocking call would after EAGAIN. Returns 0 or the call's error.
long await_socket(int fd, short event, int64_t *deadline);

#endif
