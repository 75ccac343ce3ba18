// Waiting for the kernel and the links at once: epoll, poll, select and blocking calls.
#include "shim.h"

#include <sched.h>
#include <sys/signalfd.h>
#include <time.h>

enum {
	SECOND = 1000000000,
	FOREVER = -1,

	// A thread stays awake only while that pays, as the library's pollers do. Catching an
	// event is worth WORTH to a busy thread, and nothing to another.
	STAKE = 200000,
	WORTH = 100000,
	MAX_BALANCE = 10000000,
	MAX_FAILURES = 5, // each quadruples the waits that sleep at once

	// A spinning thread asks the kernel, and offers its core, after so many looks at links.
	LOOKS = 64,

	// A longer list is left to the kernel, and so its connections return to TCP.
	MAX_LIST = FD_SETSIZE,
};

PER_THREAD unsigned calls_since_wait;
static PER_THREAD struct { int64_t balance, last_wait; unsigned pause, failures; } account;

int64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * (int64_t)SECOND + t.tv_nsec;
}

// Returns how long the wait that begins now may stay awake.
static int64_t open_account(int64_t start) {
	bool busy = start - account.last_wait < BUSY * (int64_t)calls_since_wait;
	calls_since_wait = 0;
	account.last_wait = start;
	if (!busy) return 0;
	if (account.balance <= 0 && account.pause > 0) {
		account.pause--;
		return 0;
	}
	if (account.balance <= 0) account.balance = STAKE;
	return account.balance < STAKE ? account.balance : STAKE;
}

static void book(int64_t gain) {
	account.balance = account.balance + gain < MAX_BALANCE ? account.balance + gain : MAX_BALANCE;
	if (account.balance > MAX_BALANCE / 10) account.failures = 0;
	if (account.balance > 0) return;
	// A wait that has lost a time slice stops the next tries for longer.
	int64_t overdraft = -account.balance < MAX_BALANCE ? -account.balance : MAX_BALANCE;
	account.pause = (unsigned)(1 + overdraft / STAKE) << 2 * account.failures;
	account.failures += account.failures < MAX_FAILURES;
}

struct wait {
	// What to sleep on, with room for two more.
	struct pollfd *list;
	int count;

	// With events, the list is just that epoll set.
	struct epoll_event *events;
	int room;

	const sigset_t *mask; // or null for the thread's
	bool restarts; // a handler with SA_RESTART gives ERESTART
	int64_t deadline;
};

static int look(struct wait *w, struct sdprun_waiter *self, bool arm, int have) {
	if (!w->events) return engine.look_list(self, arm, w->list, w->count);
	return engine.look_set(self, arm, w->list->fd, w->events, have, w->room);
}

static int ask_kernel(struct wait *w) {
	int n = w->events ? REAL(epoll_pwait)(w->list->fd, w->events, w->room, 0, NULL) : REAL(poll)(w->list, (nfds_t)w->count, 0);
	if (n < 0 && errno == EINTR) return 0; // the signal has been put off
	return n < 0 ? -errno : n;
}

static int look_at_both(struct wait *w, struct sdprun_waiter *self) {
	int n = ask_kernel(w);
	return n < 0 ? n : look(w, self, false, n);
}

static int spin(struct wait *w, struct sdprun_waiter *self, int64_t start) {
	int64_t limit = open_account(start), spent = 0;
	int n = 0;
	if (limit == 0) return 0;
	for (; n == 0 && self->hot && spent < limit && (w->deadline == FOREVER || start + spent < w->deadline); spent = now() - start) {
		for (unsigned looks = 0; looks < LOOKS && n == 0; looks += self->hot + 1) n = look(w, self, false, 0);
		if (n != 0) continue;
		sched_yield();
		n = look_at_both(w, self);
	}
	book((n > 0 ? WORTH : 0) - spent);
	return n;
}

// Makes the signalfd readable for the signals that the mask lets in. Poll then returns before
// a handler runs, and we can see whose it is.
static int watch_signals(const struct sdprun_waiter *self, const sigset_t *mask) {
	static PER_THREAD sigset_t last;
	static PER_THREAD bool known;
	if (self->signals < 0 || (known && memcmp(&last, mask, sizeof(uint64_t)) == 0)) return self->signals;
	sigset_t let_in;
	sigemptyset(&let_in);
	for (int sig = 1; sig < NSIG; sig++) {
		if (!sigismember(mask, sig)) sigaddset(&let_in, sig);
	}
	last = *mask;
	known = true;
	return signalfd(self->signals, &let_in, 0);
}

// Runs the pending handlers, and returns what they mean for a blocking call.
static int deliver_signals(const sigset_t *mask) {
	sigset_t pending;
	sigpending(&pending);
	int result = 0;
	for (int sig = 1; sig < NSIG && result != -EINTR; sig++) {
		struct sigaction action;
		if (sigismember(&pending, sig) != 1 || sigismember(mask, sig) || sigaction(sig, NULL, &action) != 0) continue;
		if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) result = action.sa_flags & SA_RESTART ? -ERESTART : -EINTR;
	}
	// Another thread may have taken them meanwhile.
	return poll_with_handlers(NULL, 0, &(struct timespec){0}, mask) < 0 ? (result ? result : -ERESTART) : 0;
}

// Returns events, an error, or zero to look again.
static int fall_asleep(struct wait *w, struct sdprun_waiter *self) {
	int n = look(w, self, true, 0);
	struct pollfd *ear = &w->list[w->count], *signals = ear + 1;
	if (n == 0) {
		sigset_t mask = w->mask ? *w->mask : *hold_signals();
		int64_t left = w->deadline - now();
		struct timespec timeout = {left > 0 ? left / SECOND : 0, left > 0 ? left % SECOND : 0};
		*ear = (struct pollfd){.fd = self->ear, .events = POLLIN};
		*signals = (struct pollfd){.fd = w->restarts ? watch_signals(self, &mask) : -1, .events = POLLIN};
		n = poll_with_handlers(w->list, w->count + 1 + w->restarts, w->deadline == FOREVER ? NULL : &timeout, &mask);
		if (n > 0) n = 0;
		self->rung |= ear->revents != 0;
		__atomic_store_n(&self->asleep, 0, __ATOMIC_SEQ_CST);
		if (n == -EINTR && signals->fd >= 0) return -ERESTART; // it was one of the C library's own
		if (n == 0 && signals->revents) return deliver_signals(&mask);
		if (n == 0) n = w->events && w->list->revents ? look_at_both(w, self) : look(w, self, false, 0);
	}
	__atomic_store_n(&self->asleep, 0, __ATOMIC_SEQ_CST);
	return n;
}

// A wait that never sleeps would otherwise starve the signals that only its own mask lets in.
static int deliver_pending(const sigset_t *mask) {
	sigset_t pending;
	uint64_t waiting, blocked;
	sigpending(&pending);
	memcpy(&waiting, &pending, sizeof waiting);
	memcpy(&blocked, mask, sizeof blocked);
	return waiting & ~blocked ? poll_with_handlers(NULL, 0, &(struct timespec){0}, mask) : 0;
}

// The caller has entered.
static int await(struct wait *w, int64_t timeout) {
	struct sdprun_waiter *self = this_waiter();
	if (!self) return SDPRUN_NOT_OURS;
	int n = look_at_both(w, self);
	if (n == 0 && w->mask && (timeout != 0 || !w->events)) n = deliver_pending(w->mask);
	if (n != 0 || timeout == 0) return n;
	int64_t start = now();
	w->deadline = timeout < 0 ? FOREVER : start + timeout;
	if (self->hot) n = spin(w, self, start);
	while (n == 0) {
		n = fall_asleep(w, self);
		if (w->deadline != FOREVER && now() >= w->deadline) break;
	}
	return n;
}

static int visit_and_await(struct wait *w, int64_t timeout) {
	if (is_inside()) return SDPRUN_NOT_OURS;
	struct visit v;
	enter(&v);
	return (int)leave(&v, await(w, timeout));
}

static int64_t from_milliseconds(int timeout) { return timeout < 0 ? FOREVER : timeout * (int64_t)1000000; }

static int64_t from_parts(time_t seconds, int64_t nanoseconds) { return seconds > INT32_MAX ? FOREVER : seconds * (int64_t)SECOND + nanoseconds; }

static bool is_valid(const struct timespec *t) { return !t || (t->tv_sec >= 0 && t->tv_nsec >= 0 && t->tv_nsec < SECOND); }

static int64_t from_timespec(const struct timespec *t) { return t ? from_parts(t->tv_sec, t->tv_nsec) : FOREVER; }

long await_socket(int fd, short event, int64_t *deadline) {
	if (*deadline == 0) {
		struct timeval limit = {0};
		getsockopt(fd, SOL_SOCKET, event == POLLIN ? SO_RCVTIMEO : SO_SNDTIMEO, &limit, &(socklen_t){sizeof limit});
		int64_t timeout = from_parts(limit.tv_sec, limit.tv_usec * 1000);
		*deadline = timeout > 0 ? now() + timeout : FOREVER;
	}
	int64_t left = *deadline == FOREVER ? FOREVER : *deadline - now();
	if (*deadline != FOREVER && left <= 0) return -EAGAIN;
	struct pollfd list[3] = {{.fd = fd, .events = event}};
	unsigned closes = descriptors[fd].closes;
	int n = await(&(struct wait){.list = list, .count = 1, .restarts = true}, left);
	if (n == -EINTR || (n == -ERESTART && *deadline != FOREVER)) return -EINTR;
	if (n != -ERESTART && descriptors[fd].closes != closes) return -EBADF; // the number may mean another file by now
	if (n == 0) return -EAGAIN;
	if (state_of(fd) != ADOPTED) return SDPRUN_NOT_OURS; // it was released, or a handler has closed it or forked
	return n > 0 ? 0 : n;
}

static bool is_watched_for_input(const struct descriptor *d) { return d->watched && (d->event.events & (EPOLLIN | EPOLLRDNORM)); }

EXPORT int epoll_ctl(int set, int op, int fd, struct epoll_event *event) {
	if (op != EPOLL_CTL_DEL && state_of(fd) == INHERITED) release(fd);
	int result = REAL(epoll_ctl)(set, op, fd, event);
	if (result != 0 || !in_range(fd)) return result;
	struct descriptor *d = &descriptors[fd];
	bool elsewhere = d->watched && d->set != set && descriptors[d->set].closes == d->set_closes;
	if (elsewhere || !in_range(set) || (op != EPOLL_CTL_DEL && (event->events & EPOLLONESHOT))) {
		d->pinned = true;
		if (state_of(fd) != INHERITED) release(fd);
		return result;
	}
	bool was_read = is_watched_for_input(d);
	if ((d->watched = op != EPOLL_CTL_DEL)) d->event = *event;
	d->set = set;
	d->set_closes = descriptors[set].closes;
	if (state_of(fd) == ADOPTED && (was_read || is_watched_for_input(d))) {
		struct visit v;
		enter(&v);
		this_waiter();
		descriptors[set].has_adopted = true;
		engine.watch(set, fd, d->watched ? event : NULL);
		leave(&v, 0);
	}
	return result;
}

// This is for a child that waits on its parent's set.
static void release_members(int set) {
	for (int fd = 0; fd < descriptors_used; fd++) {
		if (state_of(fd) == INHERITED && descriptors[fd].watched && descriptors[fd].set == set) release(fd);
	}
	descriptors[set].has_adopted = false;
}

static int epoll_with_links(int set, struct epoll_event *events, int room, int64_t timeout, const sigset_t *mask) {
	if (!in_range(set) || !descriptors[set].has_adopted || !events) return SDPRUN_NOT_OURS;
	notice_fork();
	if (forked_from_engine) {
		release_members(set);
		return SDPRUN_NOT_OURS;
	}
	if (adopted_now == 0) return SDPRUN_NOT_OURS;
	struct pollfd list[3] = {{.fd = set, .events = POLLIN}};
	return visit_and_await(&(struct wait){.list = list, .count = 1, .events = events, .room = room, .mask = mask}, timeout);
}

EXPORT int epoll_pwait(int set, struct epoll_event *events, int room, int timeout, const sigset_t *mask) {
	int n = epoll_with_links(set, events, room, from_milliseconds(timeout), mask);
	return n == SDPRUN_NOT_OURS ? REAL(epoll_pwait)(set, events, room, timeout, mask) : n;
}

#if __GLIBC_PREREQ(2, 35)
EXPORT int epoll_pwait2(int set, struct epoll_event *events, int room, const struct timespec *timeout, const sigset_t *mask) {
	int n = is_valid(timeout) ? epoll_with_links(set, events, room, from_timespec(timeout), mask) : SDPRUN_NOT_OURS;
	return n == SDPRUN_NOT_OURS ? REAL(epoll_pwait2)(set, events, room, timeout, mask) : n;
}
#endif

EXPORT int epoll_wait(int set, struct epoll_event *events, int room, int timeout) { return epoll_pwait(set, events, room, timeout, NULL); }

static bool reads_adopted(int fd) {
	if (state_of(fd) == INHERITED) release(fd);
	return state_of(fd) == ADOPTED;
}

static int poll_with_links(struct pollfd *fds, nfds_t count, int64_t timeout, const sigset_t *mask) {
	bool any = false;
	for (nfds_t i = 0; engines_descriptors && count <= MAX_LIST && i < count; i++) {
		any |= (fds[i].events & (POLLIN | POLLRDNORM)) && reads_adopted(fds[i].fd);
	}
	if (!any) return SDPRUN_NOT_OURS;
	struct pollfd list[count + 2];
	memcpy(list, fds, count * sizeof *fds);
	int n = visit_and_await(&(struct wait){.list = list, .count = (int)count, .mask = mask}, timeout);
	for (nfds_t i = 0; i < count; i++) fds[i].revents = n > 0 ? list[i].revents : 0;
	return n;
}

EXPORT int poll(struct pollfd *fds, nfds_t count, int timeout) {
	int n = poll_with_links(fds, count, from_milliseconds(timeout), NULL);
	return n == SDPRUN_NOT_OURS ? REAL(poll)(fds, count, timeout) : n;
}

EXPORT int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask) {
	int n = is_valid(timeout) ? poll_with_links(fds, count, from_timespec(timeout), mask) : SDPRUN_NOT_OURS;
	return n == SDPRUN_NOT_OURS ? REAL(ppoll)(fds, count, timeout, mask) : n;
}

_Noreturn void __chk_fail(void);

EXPORT int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t room) {
	if (count > room / sizeof *fds) __chk_fail();
	return poll(fds, count, timeout);
}

EXPORT int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask, size_t room) {
	if (count > room / sizeof *fds) __chk_fail();
	return ppoll(fds, count, timeout, mask);
}

// What select's three sets ask of poll, and what counts as an answer.
static const short asks[3] = {POLLIN, POLLOUT, POLLPRI}, answers[3] = {POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI};

static int select_with_links(int limit, fd_set *sets[3], int64_t timeout, const sigset_t *mask) {
	bool any = false;
	for (int fd = 0; engines_descriptors && sets[0] && limit <= MAX_LIST && fd < limit; fd++) any |= FD_ISSET(fd, sets[0]) && reads_adopted(fd);
	if (!any) return SDPRUN_NOT_OURS;
	struct pollfd list[limit];
	nfds_t count = 0;
	for (int fd = 0; fd < limit; fd++) {
		list[count] = (struct pollfd){.fd = fd};
		for (int s = 0; s < 3; s++) list[count].events |= sets[s] && FD_ISSET(fd, sets[s]) ? asks[s] : 0;
		count += list[count].events != 0;
	}
	int polled = poll_with_links(list, count, timeout, mask), n = 0;
	if (polled < 0) return polled;
	for (nfds_t i = 0; i < count; i++) {
		if (list[i].revents & POLLNVAL) return SDPRUN_NOT_OURS;
		for (int s = 0; s < 3; s++) n += (list[i].events & asks[s]) && (list[i].revents & answers[s]);
	}
	if (n == 0 && polled > 0) return SDPRUN_NOT_OURS; // a hang-up that select was not asked about
	for (nfds_t i = 0; i < count; i++) {
		for (int s = 0; s < 3; s++) {
			if (sets[s] && !(list[i].revents & answers[s])) FD_CLR(list[i].fd, sets[s]);
		}
	}
	return n;
}

EXPORT int select(int limit, fd_set *in, fd_set *out, fd_set *urgent, struct timeval *timeout) {
	if (!engines_descriptors || (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0 || timeout->tv_usec > INT32_MAX))) {
		return REAL(select)(limit, in, out, urgent, timeout);
	}
	int64_t start = now(), whole = timeout ? from_parts(timeout->tv_sec, timeout->tv_usec * 1000) : FOREVER;
	int n = select_with_links(limit, (fd_set *[]){in, out, urgent}, whole, NULL);
	int64_t left = whole - (now() - start);
	if (whole != FOREVER) *timeout = left > 0 ? (struct timeval){left / SECOND, left % SECOND / 1000} : (struct timeval){0};
	return n == SDPRUN_NOT_OURS ? REAL(select)(limit, in, out, urgent, timeout) : n;
}

EXPORT int pselect(int limit, fd_set *in, fd_set *out, fd_set *urgent, const struct timespec *timeout, const sigset_t *mask) {
	int n = is_valid(timeout) ? select_with_links(limit, (fd_set *[]){in, out, urgent}, from_timespec(timeout), mask) : SDPRUN_NOT_OURS;
	return n == SDPRUN_NOT_OURS ? REAL(pselect)(limit, in, out, urgent, timeout, mask) : n;
}
