// A process whose first thread has called pthread_exit ends with its last. The engine's
// threads never end, and take no signals, so they must not count.
#include "shim.h"

#include <dirent.h>

enum { LOOK_MICROSECONDS = 250000 };

static bool is_engines_thread(const char *id) {
	char path[300], name[16] = "";
	snprintf(path, sizeof path, "/proc/self/task/%s/comm", id);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	bool is = REAL(read)(fd, name, sizeof name - 1) > 0 && strcmp(name, "sdpnet\n") == 0;
	REAL(close)(fd);
	return is;
}

int signal_engine(int sig) {
	DIR *threads = opendir("/proc/self/task");
	if (!threads) return 0;
	int told = 0;
	for (struct dirent *t; (t = readdir(threads));) told += is_engines_thread(t->d_name) && tgkill(getpid(), atoi(t->d_name), sig) == 0;
	closedir(threads);
	return told;
}

// Reports whether the first thread is dead, and only the caller lives beside the engine's.
static bool program_is_over(void) {
	int engines = signal_engine(0), threads = 0, fd = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
	char stat[512] = "", state = 0;
	REAL(read)(fd, stat, sizeof stat - 1);
	REAL(close)(fd);
	const char *rest = strrchr(stat, ')');
	if (rest) sscanf(rest, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %d", &state, &threads);
	return state == 'Z' && threads == engines + 2;
}

static void *await_program(void *unused) {
	while (!program_is_over()) usleep(LOOK_MICROSECONDS);
	exit(0);
	return unused;
}

// The first thread's end calls this too, and whichever comes second starts the watch.
void end_with_program(void) {
	static _Atomic pid_t called_in;
	pthread_t watcher;
	if (atomic_exchange(&called_in, getpid()) == getpid()) pthread_create(&watcher, NULL, await_program, NULL);
}

EXPORT void pthread_exit(void *result) {
	if (gettid() == getpid()) {
		struct visit v;
		enter(&v);
		hold_signals();
		end_with_program();
		leave(&v, 0);
	}
	REAL(pthread_exit)(result);
	abort();
}
