// Children and exec.
#include "shim.h"

#include <sys/mman.h>

// This is longer than the engine waits for a peer to leave the link.
enum { CLAIM_MILLISECONDS = 10000 };

atomic_uint children;
int claims = -1;

static pid_t this_process;
static bool *unforked; // on a page that any fork wipes

bool in_vfork(void) { return this_process != 0 && getpid() != this_process; }

static void before_fork(void) { children++; }

// A fork costs the parent's connections nothing until the child uses one.
static void in_child(void) {
	this_process = getpid();
	if (unforked) *unforked = true;
	abandon_engine();
	for (int fd = 0; fd < descriptors_used; fd++) {
		if (descriptors[fd].state == ADOPTED) descriptors[fd].state = INHERITED;
	}
}

bool watch_for_forks(void) {
	void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (page == MAP_FAILED || madvise(page, 1, MADV_WIPEONFORK) != 0) return false;
	unforked = page;
	return *unforked = true;
}

void notice_fork(void) {
	if (!*unforked) in_child();
}

__attribute__((constructor)) static void follow_forks(void) {
	this_process = getpid();
	pthread_atfork(before_fork, NULL, in_child);
}

// Has the parent's engine release a connection. If that engine is gone, the peer has seen to
// the rest. If it does not answer, the socket may lack bytes, and is reset.
void claim_inherited(int fd) {
	struct visit v;
	enter(&v);
	hold_signals();
	int answer[2];
	struct sdprun_claim claim = {(uint64_t)fd, descriptors[fd].cookie};
	bool ours = cookie_of(fd) == claim.cookie, settled = false;
	if (ours && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, answer) == 0) {
		union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof(int))]; } control = {.bytes = {0}};
		control.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
		memcpy(control.bytes + CMSG_LEN(0), &answer[1], sizeof(int));
		struct iovec body = {&claim, sizeof claim};
		struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
		REAL(sendmsg)(claims, &message, MSG_NOSIGNAL);
		REAL(close)(answer[1]);
		settled = REAL(poll)(&(struct pollfd){.fd = answer[0], .events = POLLIN}, 1, CLAIM_MILLISECONDS) == 1;
		REAL(close)(answer[0]);
	}
	if (ours && !settled) REAL(connect)(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
	leave(&v, 0);
}

// The next program gets the sockets that stay open.
static void before_exec(void) {
	int saved = errno;
	children++;
	for (int fd = 0; fd < descriptors_used; fd++) {
		if (state_of(fd) >= ADOPTED && REAL(fcntl)(fd, F_GETFD) == 0) release(fd);
	}
	errno = saved;
}

// A child may outlive us, and must then find the unread bytes in its socket.
__attribute__((destructor)) static void before_exit(void) {
	for (int fd = 0; fd < descriptors_used; fd++) {
		if (state_of(fd) == ADOPTED && descriptors[fd].children != children && has_unread(fd)) release(fd);
	}
}

EXPORT int execve(const char *path, char *const arguments[], char *const environment[]) {
	before_exec();
	return REAL(execve)(path, arguments, environment);
}

EXPORT int execvpe(const char *file, char *const arguments[], char *const environment[]) {
	before_exec();
	return REAL(execvpe)(file, arguments, environment);
}

EXPORT int fexecve(int fd, char *const arguments[], char *const environment[]) {
	before_exec();
	return REAL(fexecve)(fd, arguments, environment);
}

EXPORT int execv(const char *path, char *const arguments[]) { return execve(path, arguments, environ); }

EXPORT int execvp(const char *file, char *const arguments[]) { return execvpe(file, arguments, environ); }

static int exec_list(__typeof__(execve) *exec, const char *file, const char *first, va_list rest, bool has_environment) {
	size_t count = 1;
	va_list counting;
	va_copy(counting, rest);
	while (va_arg(counting, char *)) count++;
	va_end(counting);
	char *arguments[count + 1];
	arguments[0] = (char *)first;
	for (size_t i = 1; i <= count; i++) arguments[i] = va_arg(rest, char *);
	return exec(file, arguments, has_environment ? va_arg(rest, char **) : environ);
}

#define EXEC_LIST(name, exec, has_environment) \
	EXPORT int name(const char *file, const char *first, ...) { \
		va_list rest; \
		va_start(rest, first); \
		int result = exec_list(exec, file, first, rest, has_environment); \
		va_end(rest); \
		return result; \
	}

EXEC_LIST(execl, execve, false)
EXEC_LIST(execle, execve, true)
EXEC_LIST(execlp, execvpe, false)

// File actions are opaque, so a socket that one of them copies is left to the unread rule.
#define SPAWN(name) \
	EXPORT int name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions, \
		const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) { \
		before_exec(); \
		return REAL(name)(pid, file, actions, attributes, arguments, environment); \
	}

SPAWN(posix_spawn)
SPAWN(posix_spawnp)

EXPORT int system(const char *command) {
	before_exec();
	return REAL(system)(command);
}

EXPORT FILE *popen(const char *command, const char *mode) {
	before_exec();
	return REAL(popen)(command, mode);
}
