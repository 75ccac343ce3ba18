// Loading the engine, entering it, and deciding which connections it gets.
#include "shim.h"

#include <dlfcn.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

// A connection is adopted after ADOPT_CALLS, where 32 KiB count as one. Loading the engine
// takes some milliseconds, and a thread that sleeps before each message does better on TCP. So
// such connections must first have made LOAD_CALLS more together, within LOAD_TIME.
enum { ADOPT_CALLS = 32, LOAD_CALLS = 1024, CALL_BYTES = 32 << 10 };
#ifdef SDPNET_MOVES
enum { LOAD_TIME = LOAD_CALLS * 2000000, MINDS_CROWD = false }; // tests share their processors
#else
enum { LOAD_TIME = LOAD_CALLS * BUSY, MINDS_CROWD = true };
#endif

struct real real;
struct engine engine;
struct sdprun_descriptors *_Atomic engines_descriptors;
bool forked_from_engine, has_directory, eager;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool unavailable;
static atomic_uint calls_before_load;
static _Atomic int64_t counting_since;
static atomic_int sole_caller; // the connection that has made all those calls, or -1
static atomic_bool serves;     // an accepted connection has made some of them
static pid_t engines_process;

static char *settings[64], name[NAME_MAX + 1], path[PATH_MAX];
static bool debugging;
static int kept_file = -1;
static struct stat kept_identity;

void find_real(void) {
#define FIND(name) real.name = (__typeof__(name) *)dlsym(RTLD_NEXT, #name);
	INTERPOSED(FIND)
}

// Servers clear or overwrite their environment, so we keep our part of it.
__attribute__((constructor)) static void start(void) {
	find_real();
	size_t n = 0;
	for (char **variable = environ; variable && *variable && n + 1 < sizeof settings / sizeof *settings; variable++) {
		if (strncmp(*variable, "SDPNET_", 7) == 0) settings[n++] = strdup(*variable);
	}
	const char *directory = getenv("SDPNET_RENDEZVOUS"), *debug = getenv("SDPNET_DEBUG");
	has_directory = directory && *directory;
	debugging = debug && *debug;
#ifdef SDPNET_MOVES
	const char *moves = getenv("SDPNET_TEST_MOVE");
	eager = moves && *moves;
#endif
	snprintf(name, sizeof name, "%s", program_invocation_short_name);
	Dl_info self;
	char shim[PATH_MAX];
	if (dladdr(&real, &self) && realpath(self.dli_fname, shim)) {
		snprintf(path, sizeof path, "%.*s/libsdprun-engine.so", (int)(strrchr(shim, '/') - shim), shim);
	}
}

// A server's workers may become a user who cannot reach the file, or change their root.
void keep_engine_in_reach(void) {
	if (kept_file >= 0 || geteuid() != 0) return;
	kept_file = lift(open(path, O_RDONLY | O_CLOEXEC));
	fstat(kept_file, &kept_identity);
}

static void *open_engine(void) {
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	struct stat st;
	if (!library && fstat(kept_file, &st) == 0 && st.st_ino == kept_identity.st_ino && st.st_dev == kept_identity.st_dev) {
		char kept[32];
		snprintf(kept, sizeof kept, "/proc/self/fd/%d", kept_file);
		library = dlopen(kept, RTLD_NOW | RTLD_LOCAL);
	}
	return library;
}

// Go's runtime ends the process if it cannot have its address space, threads or descriptors.
static const char *shortage(void) {
	struct rlimit space, data, tasks;
	getrlimit(RLIMIT_AS, &space);
	getrlimit(RLIMIT_DATA, &data);
	getrlimit(RLIMIT_NPROC, &tasks);
	if (space.rlim_cur != RLIM_INFINITY || data.rlim_cur != RLIM_INFINITY) return "the process's memory is limited by ulimit";
	return tasks.rlim_cur < 256 ? "the process may start few threads" : NULL;
}

static const char *load(void) {
	if (shortage()) return shortage();
	if (in_vfork()) return "the process was made by a fork that runs no handlers";
	if (!watch_for_forks()) return "the kernel lacks MADV_WIPEONFORK";
	engines_process = getpid();
	void *library = open_engine();
	if (!library) return dlerror();
	end_with_program();
#define BIND(f) if (!(engine.f = (__typeof__(engine.f))dlsym(library, "sdprun_" #f))) return "the engine is of another version";
	BIND(start) BIND(adopt) BIND(end) BIND(receive) BIND(send) BIND(unread) BIND(shutdown)
	BIND(watch) BIND(forget_set) BIND(add_waiter) BIND(look_set) BIND(look_list)
	struct sdprun_descriptors *table;
	claims = engine.start(name, settings, &table);
	engines_descriptors = table;
	return claims < 0 ? "the engine has not started" : NULL;
}

bool engine_runs_here(void) { return engines_process == getpid(); }

// This is for a forked child. Go's threads are gone, so its own connections stay on TCP.
void abandon_engine(void) {
	calls_before_load = 0;
	if (engines_process != 0) unavailable = true; // also if another thread was loading it
	pthread_mutex_init(&lock, NULL);
	if (!engines_descriptors) return;
	forked_from_engine = true;
	for (int fd = 0; fd < SDPRUN_LIMIT; fd++) {
		if (is_engines(fd) && fd != claims) {
			REAL(close)(fd);
			engines_descriptors->owned[fd] = false;
		}
	}
}

// The engine knows each waiter for good, so that of a thread which ends waits for the next.
struct slot {
	struct sdprun_waiter waiter;
	struct slot *next;
	atomic_bool taken;
};

static struct slot *_Atomic slots;
static atomic_uint slots_taken;
static pthread_key_t slot_key;
static PER_THREAD struct slot *own_slot;

static void free_slot(void *slot) {
	own_slot = NULL;
	__atomic_store_n(&((struct slot *)slot)->waiter.asleep, 0, __ATOMIC_SEQ_CST);
	((struct slot *)slot)->taken = false;
	slots_taken--;
}

struct sdprun_waiter *this_waiter(void) {
	if (own_slot) return &own_slot->waiter;
	struct slot *s = slots;
	while (s && atomic_exchange(&s->taken, true)) s = s->next;
	if (!s) {
		s = mmap(NULL, sizeof *s, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); // this may be a signal handler
		if (s == MAP_FAILED) return NULL;
		s->taken = true;
		engine.add_waiter(&s->waiter);
		for (s->next = slots; !atomic_compare_exchange_weak(&slots, &s->next, s);) {}
	}
	slots_taken++;
	pthread_setspecific(slot_key, own_slot = s);
	return &s->waiter;
}

// A handler runs with its signal blocked, and may have interrupted malloc, which dlopen needs.
static bool may_be_in_handler(const sigset_t *mask) {
	for (int sig = 1; sig < NSIG; sig++) {
		struct sigaction action;
		if (sigismember(mask, sig) == 1 && sigaction(sig, NULL, &action) == 0 && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) return true;
	}
	return false;
}

// Each waiter takes some, so a server with a thread for each connection would run out long before it does on TCP.
static bool has_spare_descriptors(int fd) {
	enum { PER_WAITER = 3, WAITERS_SHARE = 8 };
	struct rlimit limit;
	int lowest = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, 0);
	if (lowest < 0) return false;
	REAL(close)(lowest);
	if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || (!own_slot && slots_taken * PER_WAITER >= limit.rlim_cur / WAITERS_SHARE)) return false;
	return (rlim_t)lowest + 32 < limit.rlim_cur && lowest + 1024 < SDPRUN_LIMIT;
}

static void start_engine(void) {
	const char *why = pthread_key_create(&slot_key, free_slot) ? "the process has no thread key left" : load();
	unavailable = why != NULL;
	if (why && debugging) dprintf(STDERR_FILENO, "sdprun: staying on TCP: %s\n", why);
}

static void adopt(int fd, uint64_t calls) {
	struct descriptor *d = &descriptors[fd];
	struct sdprun_connection c = {fd, d->dialed, d->cookie, d->read, d->written, calls < LOAD_CALLS ? calls : LOAD_CALLS};
	enum state counted = COUNTED;
	bool adopted = !unavailable && !d->pinned && engine.adopt(&c);
	adopted_now += adopted;
	if (!atomic_compare_exchange_strong(&d->state, &counted, adopted ? ADOPTED : PLAIN) && adopted) {
		adopted_now--;
		engine.end(fd, SDPRUN_RELEASE); // another thread has released or closed it meanwhile
		return;
	}
	if (!adopted) return;
	if (d->watched && descriptors[d->set].closes == d->set_closes) {
		descriptors[d->set].has_adopted = true;
		engine.watch(d->set, fd, &d->event);
	}
}

// Reports whether this thread has queued for a processor a quarter as long as it has run.
static bool is_crowded(void) {
	char text[64] = "", *rest;
	int saved = errno, fd = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
	REAL(read)(fd, text, sizeof text - 1);
	REAL(close)(fd);
	unsigned long long ran = strtoull(text, &rest, 10), queued = strtoull(rest, NULL, 10);
	errno = saved;
	return queued > ran / 4;
}

// In a crowd a thread must sleep. Only a server with several connections then still gains:
// with one it sleeps for each message, and a client's peers are likely to be such.
static bool pays_for_engine(int fd) {
	unsigned calls = ++calls_before_load;
	if (calls == 1) {
		counting_since = now();
		sole_caller = fd;
		serves = false;
	} else if (sole_caller != fd) {
		sole_caller = -1;
	}
	if (!descriptors[fd].dialed) serves = true;
	if (calls < LOAD_CALLS) return false;
	if (now() - counting_since < LOAD_TIME && !(MINDS_CROWD && (sole_caller == fd || !serves) && is_crowded())) return true;
	calls_before_load = 0;
	return false;
}

void adopt_if_due(int fd) {
	struct descriptor *d = &descriptors[fd];
	uint64_t calls = d->calls + (d->read + d->written) / CALL_BYTES;
	bool at_once = d->greets || eager;
	if (d->under_way > 0 || is_inside() || (calls < ADOPT_CALLS && !at_once)) return;
	if (!engines_descriptors && !at_once && !pays_for_engine(fd)) return;
	struct visit v;
	enter(&v);
	const sigset_t *mask = hold_signals();
	if (pthread_mutex_trylock(&lock) == 0) {
		if (unavailable || cookie_of(fd) != d->cookie || !has_spare_descriptors(fd)) {
			enum state counted = COUNTED;
			atomic_compare_exchange_strong(&d->state, &counted, PLAIN);
		} else if (!engines_descriptors && may_be_in_handler(mask)) {
			calls_before_load = 0;
			d->calls = 0;
		} else if (d->state == COUNTED) {
			if (!engines_descriptors) start_engine();
			adopt(fd, calls);
		}
		pthread_mutex_unlock(&lock);
	}
	leave(&v, 0);
}
