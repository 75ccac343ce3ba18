// A crash report takes a backtrace, and may then list the process's memory to test it, as
// Redis's does. That overwrites Go's stacks for a while. So the engine's threads stand still
// from then until the program next uses the engine.
#include "shim.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>

// Linux never sends this, and it is the one signal of ours that the engine's threads let in.
enum { HALT = SIGSTKFLT, HALT_SECONDS = 30, PATIENCE_MILLISECONDS = 500 };

atomic_int halted;
static atomic_int standing;
static PER_THREAD bool has_traced;

static void stand_still(int sig) {
	(void)sig;
	standing++;
	syscall(SYS_futex, &halted, FUTEX_WAIT_PRIVATE, 1, &(struct timespec){.tv_sec = HALT_SECONDS});
}

static void halt_engine(void) {
	struct sigaction action = {.sa_handler = stand_still, .sa_flags = SA_ONSTACK | SA_RESTART};
	sigaction(HALT, &action, NULL);
	standing = 0;
	halted = 1;
	int told = signal_engine(HALT);
	for (int waited = 0; standing < told && waited < PATIENCE_MILLISECONDS; waited++) usleep(1000);
}

void resume_engine(void) {
	halted = 0;
	syscall(SYS_futex, &halted, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

EXPORT int backtrace(void **frames, int room) {
	has_traced = true;
	return REAL(backtrace)(frames, room);
}

EXPORT FILE *fopen(const char *path, const char *mode) {
	if (has_traced && engines_descriptors && engine_runs_here() && !halted && path && strcmp(path, "/proc/self/maps") == 0) halt_engine();
	return REAL(fopen)(path, mode);
}

EXPORT __typeof__(fopen) fopen64 __attribute__((alias("fopen")));
