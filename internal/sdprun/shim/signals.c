// Keeping the program's handlers out of the engine. Blocking signals for each call would cost
// more than the call. So each handler is wrapped, and a signal that comes at a bad time is
// sent again, and blocked until then.
#include "shim.h"

#include <sys/syscall.h>
#include <ucontext.h>

typedef void handler(int, siginfo_t *, void *);

static const uint64_t all = UINT64_MAX;

// What the program has asked for. A plain handler ignores the further arguments.
static handler *_Atomic handlers[NSIG];
static struct sigaction actions[NSIG];

static PER_THREAD struct thread {
	volatile bool inside, holding;
	sigset_t mask; // the program's, while holding
} thread;

// The system call also blocks the C library's own signals, which pthread_sigmask would not.
static void set_mask(const void *mask, void *old) { syscall(SYS_rt_sigprocmask, SIG_SETMASK, mask, old, sizeof all); }

static void hold_from(const void *mask) {
	if (!thread.holding) memcpy(&thread.mask, mask, sizeof all);
	thread.holding = true;
}

const sigset_t *hold_signals(void) {
	if (!thread.holding) {
		uint64_t old;
		set_mask(&all, &old);
		hold_from(&old);
	}
	return &thread.mask;
}

bool is_inside(void) { return thread.inside; }

void enter(struct visit *v) {
	v->errno_before = errno;
	thread.inside = true;
	if (halted) resume_engine();
}

long leave(const struct visit *v, long result) {
	thread.inside = false;
	if (thread.holding) {
		thread.holding = false;
		set_mask(&thread.mask, NULL);
	}
	errno = v->errno_before;
	if (result >= 0 || result == SDPRUN_NOT_OURS) return result;
	errno = (int)-result;
	return -1;
}

// A handler may make visits of its own, or never return.
int poll_with_handlers(struct pollfd *list, int count, const struct timespec *timeout, const sigset_t *mask) {
	hold_signals();
	struct thread outer = thread;
	thread.inside = thread.holding = false;
	int n = REAL(ppoll)(list, (nfds_t)count, timeout, mask);
	thread = outer;
	return n < 0 ? -errno : n;
}

static handler on_signal;

static struct sigaction wrapped(struct sigaction action) {
	action.sa_sigaction = on_signal;
	action.sa_flags |= SA_SIGINFO;
	return action;
}

__attribute__((noinline)) static void put_off(int sig, siginfo_t *info, ucontext_t *context) {
	int saved = errno;
	set_mask(&all, NULL);
	hold_from(&context->uc_sigmask);
	memcpy(&context->uc_sigmask, &all, sizeof all);
	struct sigaction again = wrapped(actions[sig]);
	if ((unsigned)again.sa_flags & SA_RESETHAND) REAL(sigaction)(sig, &again, NULL);
	syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), sig, info);
	errno = saved;
}

static void on_signal(int sig, siginfo_t *info, void *context) {
	if (thread.inside) {
		put_off(sig, info, context);
	} else {
		handlers[sig](sig, info, context);
	}
}

EXPORT int sigaction(int sig, const struct sigaction *action, struct sigaction *old) {
	if (sig <= 0 || sig >= NSIG) return REAL(sigaction)(sig, action, old);
	struct sigaction before = actions[sig], ours;
	if (action && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN && action->sa_sigaction != on_signal) {
		actions[sig] = *action;
		handlers[sig] = action->sa_sigaction;
		ours = wrapped(*action);
		action = &ours;
	}
	int result = REAL(sigaction)(sig, action, old);
	if (result == 0 && old && old->sa_sigaction == on_signal) {
		old->sa_sigaction = before.sa_sigaction;
		old->sa_flags &= before.sa_flags | ~SA_SIGINFO;
	}
	return result;
}

// The C library chooses the flags, and we then wrap what it has installed.
static sighandler_t install(__typeof__(signal) *with, int sig, sighandler_t function) {
	struct sigaction old, set;
	if (sigaction(sig, NULL, &old) != 0 || with(sig, function) == SIG_ERR) return SIG_ERR;
	if (function != SIG_DFL && function != SIG_IGN && REAL(sigaction)(sig, NULL, &set) == 0) sigaction(sig, &set, NULL);
	return old.sa_handler;
}

EXPORT sighandler_t signal(int sig, sighandler_t function) { return install(REAL(signal), sig, function); }

EXPORT sighandler_t __sysv_signal(int sig, sighandler_t function) { return install(REAL(__sysv_signal), sig, function); }
