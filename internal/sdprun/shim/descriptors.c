// Closing and copying descriptors.
#include "shim.h"

struct descriptor descriptors[SDPRUN_LIMIT];
atomic_int descriptors_used, adopted_now;

static void end(int fd, enum sdprun_end how) {
	struct visit v;
	enter(&v);
	this_waiter();
	engine.end(fd, how);
	if (atomic_exchange(&descriptors[fd].state, PLAIN) == ADOPTED) adopted_now--;
	leave(&v, 0);
}

void release(int fd) {
	if (!in_range(fd)) return;
	descriptors[fd].pinned = true;
	enum state counted = COUNTED;
	atomic_compare_exchange_strong(&descriptors[fd].state, &counted, PLAIN);
	switch (state_of(fd)) {
	case ADOPTED:
		if (engine_runs_here()) {
			end(fd, SDPRUN_RELEASE);
		} else {
			claim_inherited(fd);
		}
		break;
	case INHERITED:
		claim_inherited(fd);
		descriptors[fd].state = PLAIN;
		break;
	default:
		break;
	}
}

static void forget_set(int fd) {
	struct visit v;
	enter(&v);
	if (!forked_from_engine) engine.forget_set(fd);
	descriptors[fd].has_adopted = false;
	leave(&v, 0);
}

void forget(int fd) {
	if (!in_range(fd)) return;
	struct descriptor *d = &descriptors[fd];
	if (d->has_adopted) notice_fork();
	bool known = state_of(fd) != PLAIN || d->has_adopted;
	if (in_vfork()) {
		children += known;
		return;
	}
	int saved = errno;
	if (d->state == ADOPTED) end(fd, d->children == children ? SDPRUN_CLOSE : SDPRUN_CLOSE_COPY);
	for (struct sign *s = d->signs; d->state == LISTENING && s < d->signs + 2; s++) {
		if (s->fd >= 0 && cookie_of(s->fd) == s->cookie) REAL(close)(s->fd);
	}
	if (d->meets_shim) dials_to_shims--;
	if (d->has_adopted) forget_set(fd);
	d->state = PLAIN;
	d->watched = d->pinned = d->meets_shim = false;
	d->closes++;
	errno = saved;
}

// To the program, the engine's descriptors are not open.
EXPORT int close(int fd) {
	if (is_engines(fd)) {
		errno = EBADF;
		return -1;
	}
	forget(fd);
	return REAL(close)(fd);
}

EXPORT int close_range(unsigned first, unsigned last, int flags) {
	if (((unsigned)flags & CLOSE_RANGE_CLOEXEC) || first > last) return REAL(close_range)(first, last, flags);
	for (unsigned fd = first; fd <= last && fd < (unsigned)descriptors_used; fd++) forget((int)fd);
	for (unsigned fd = first; engines_descriptors && fd <= last && fd < SDPRUN_LIMIT; fd++) {
		if (!is_engines((int)fd)) continue;
		if (fd > first && REAL(close_range)(first, fd - 1, flags) != 0) return -1;
		first = fd + 1;
	}
	return first > last ? 0 : REAL(close_range)(first, last, flags);
}

EXPORT void closefrom(int first) {
	first = first < 0 ? 0 : first;
	if (close_range((unsigned)first, ~0U, 0) == 0) return;
	for (; engines_descriptors && first < SDPRUN_LIMIT; first++) close(first);
	REAL(closefrom)(first);
}

EXPORT int dup(int fd) {
	release(fd);
	return REAL(dup)(fd);
}

// Go cannot be told that a descriptor of its own has moved, so that number is refused.
static bool make_way(int from, int to) {
	if (from == to || REAL(fcntl)(from, F_GETFD) < 0) return true; // the call closes nothing
	if (is_engines(to) && engine_runs_here()) {
		errno = EBUSY;
		return false;
	}
	release(from);
	if (is_engines(to) && !in_vfork()) {
		engines_descriptors->owned[to] = false;
		claims = REAL(fcntl)(to, F_DUPFD_CLOEXEC, to);
		if (in_range(claims)) engines_descriptors->owned[claims] = true;
	}
	forget(to);
	return true;
}

EXPORT int dup2(int from, int to) { return make_way(from, to) ? REAL(dup2)(from, to) : -1; }

EXPORT int dup3(int from, int to, int flags) { return make_way(from, to) ? REAL(dup3)(from, to, flags) : -1; }

EXPORT int fcntl(int fd, int command, ...) {
	va_list arguments;
	va_start(arguments, command);
	void *argument = va_arg(arguments, void *);
	va_end(arguments);
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC || (command == F_SETFL && ((uintptr_t)argument & O_ASYNC))) release(fd);
	return REAL(fcntl)(fd, command, argument);
}

EXPORT __typeof__(fcntl) fcntl64 __attribute__((alias("fcntl")));

// Stdio calls the kernel without passing us.
EXPORT FILE *fdopen(int fd, const char *mode) {
	release(fd);
	return REAL(fdopen)(fd, mode);
}
