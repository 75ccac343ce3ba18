// Reading and writing.
#include "shim.h"

#include <limits.h>
#include <linux/sockios.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum direction { IN, OUT };

enum {
	KNOWN_IN = MSG_DONTWAIT | MSG_PEEK | MSG_WAITALL | MSG_NOSIGNAL | MSG_CMSG_CLOEXEC,
	KNOWN_OUT = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE,
	FILE_PIECE = 128 << 10,
};

// One call of the program's.
struct call {
	int fd;
	enum direction direction;
	int flags;
	const struct iovec *vector;
	size_t count;
	bool counting;
};

// Reports whether the engine has fd, and then has entered it.
static bool enter_for(struct visit *v, int fd, enum direction direction) {
	if (state_of(fd) == INHERITED) release(fd);
	if (state_of(fd) != ADOPTED || is_inside()) return false;
	enter(v);
	// The engine looks at the socket itself before it sends.
	if ((direction == OUT || cookie_of(fd) == descriptors[fd].cookie) && this_waiter()) return true;
	leave(v, 0);
	if (cookie_of(fd) == descriptors[fd].cookie) {
		release(fd);
	} else {
		forget(fd); // it was closed behind our back
	}
	return false;
}

// One try at the bytes of a call that follow the first done.
static long step(const struct call *c, size_t done) {
	size_t i = 0;
	while (done >= c->vector[i].iov_len) done -= c->vector[i++].iov_len;
	struct iovec rest = {(char *)c->vector[i].iov_base + done, c->vector[i].iov_len - done};
	if (c->direction == IN) return engine.receive(c->fd, &rest, c->flags & MSG_PEEK);
	return done > 0 ? engine.send(c->fd, &rest, 1) : engine.send(c->fd, c->vector + i, (int)(c->count - i));
}

static bool ends_buffer(const struct call *c, size_t done) {
	size_t end = 0;
	for (size_t i = 0; end < done; i++) end += c->vector[i].iov_len;
	return end == done;
}

// Moves the bytes, and waits where the kernel would.
static long transfer(const struct call *c, size_t total, size_t *done) {
	bool wants_all = c->direction == OUT || (c->flags & MSG_WAITALL);
	for (int64_t deadline = 0; *done < total;) {
		long n = step(c, *done);
		if (n > 0) {
			*done += (size_t)n;
			calls_since_wait++;
			if (!wants_all && !ends_buffer(c, *done)) break;
			continue;
		}
		if (n != -EAGAIN || (*done > 0 && !wants_all) || (c->flags & MSG_DONTWAIT) || (REAL(fcntl)(c->fd, F_GETFL) & O_NONBLOCK)) return n;
		n = await_socket(c->fd, c->direction == IN ? POLLIN : POLLOUT, &deadline);
		if (n == -ERESTART ? *done > 0 : n < 0) return n;
	}
	return 0;
}

static bool is_understood(const struct call *c) {
	if (c->direction == OUT) return !(c->flags & ~KNOWN_OUT);
	return !(c->flags & ~KNOWN_IN) && !((c->flags & MSG_PEEK) && ((c->flags & MSG_WAITALL) || c->count > 1));
}

// Has the kernel finish a call whose connection was released under it.
static size_t finish_on_tcp(const struct call *c, size_t done) {
	int read_flags = c->flags & MSG_WAITALL ? c->flags : c->flags | MSG_DONTWAIT;
	for (size_t i = 0, start = 0; i < c->count; start += c->vector[i++].iov_len) {
		size_t end = start + c->vector[i].iov_len;
		if (done >= end) continue;
		char *p = (char *)c->vector[i].iov_base + (done - start);
		ssize_t n = c->direction == IN ? REAL(recvfrom)(c->fd, p, end - done, read_flags, NULL, NULL) : REAL(sendto)(c->fd, p, end - done, c->flags | MSG_NOSIGNAL, NULL, 0);
		if (n > 0) done += (size_t)n;
		if (done < end) break;
	}
	return done;
}

// A socket gives its error once. TCP leaves that to the next call if this one has moved bytes.
static long keep_error(struct descriptor *d, long stop, size_t done) {
	if (done > 0 && (stop == -ECONNRESET || stop == -ETIMEDOUT)) d->held = stop;
	long held = done == 0 && (stop == 0 || stop == -EPIPE || stop == SDPRUN_NOT_OURS) ? atomic_exchange(&d->held, 0) : 0;
	return held ? held : stop;
}

static ssize_t through_engine(const struct call *c) {
	size_t total = 0, done = 0;
	for (size_t i = 0; i < c->count; i++) total += c->vector[i].iov_len;
	struct visit v;
	if (total == 0 || total > SSIZE_MAX || !enter_for(&v, c->fd, c->direction)) return SDPRUN_NOT_OURS;
	long stop = transfer(c, total, &done);
	stop = keep_error(&descriptors[c->fd], stop, done);
	if (done == 0 && stop == -EPIPE && !(c->flags & MSG_NOSIGNAL)) raise(SIGPIPE);
	ssize_t result = leave(&v, done > 0 ? (long)done : stop);
	bool given_up = result == SDPRUN_NOT_OURS && state_of(c->fd) == ADOPTED && cookie_of(c->fd) == descriptors[c->fd].cookie;
	if (given_up) release(c->fd);
	if (done > 0 && stop == SDPRUN_NOT_OURS) return (ssize_t)finish_on_tcp(c, done);
	return result;
}

// Reports whether the call is left to the kernel, and then counted must follow.
static bool is_kernels(struct call *c, ssize_t *result) {
	if (state_of(c->fd) < COUNTED) return true;
	if (!is_understood(c) || c->count > IOV_MAX || !c->vector) release(c->fd);
	if (state_of(c->fd) == COUNTED) adopt_if_due(c->fd);
	if ((c->counting = state_of(c->fd) == COUNTED)) descriptors[c->fd].under_way++;
	return c->counting || state_of(c->fd) == PLAIN || (*result = through_engine(c)) == SDPRUN_NOT_OURS;
}

static ssize_t counted(const struct call *c, ssize_t n) {
	if (!c->counting) return n;
	struct descriptor *d = &descriptors[c->fd];
	if (n > 0 && !(c->flags & MSG_PEEK)) {
		*(c->direction == IN ? &d->read : &d->written) += (uint64_t)n;
		d->calls++;
	}
	d->under_way--;
	return n;
}

#define CALL(way, flags_, vector_, count_) \
	struct call c = {.fd = fd, .direction = way, .flags = flags_, .vector = vector_, .count = (size_t)(count_)}; \
	ssize_t result

#define ONE(p, n) (&(struct iovec){(void *)(p), n})

EXPORT ssize_t read(int fd, void *p, size_t n) {
	CALL(IN, 0, ONE(p, n), 1);
	return is_kernels(&c, &result) ? counted(&c, REAL(read)(fd, p, n)) : result;
}

EXPORT ssize_t readv(int fd, const struct iovec *vector, int count) {
	CALL(IN, 0, vector, count);
	return is_kernels(&c, &result) ? counted(&c, REAL(readv)(fd, vector, count)) : result;
}

EXPORT ssize_t recvfrom(int fd, void *p, size_t n, int flags, __SOCKADDR_ARG from, socklen_t *length) {
	CALL(IN, flags, ONE(p, n), 1);
	if (is_kernels(&c, &result)) return counted(&c, REAL(recvfrom)(fd, p, n, flags, from, length));
	if (result >= 0 && from.__sockaddr__ && length) *length = 0;
	return result;
}

EXPORT ssize_t recv(int fd, void *p, size_t n, int flags) { return recvfrom(fd, p, n, flags, (struct sockaddr *)NULL, NULL); }

EXPORT ssize_t recvmsg(int fd, struct msghdr *m, int flags) {
	if (state_of(fd) < COUNTED || !m) return REAL(recvmsg)(fd, m, flags);
	CALL(IN, flags, m->msg_iov, m->msg_iovlen);
	if (is_kernels(&c, &result)) return counted(&c, REAL(recvmsg)(fd, m, flags));
	if (result >= 0) m->msg_controllen = m->msg_namelen = 0, m->msg_flags = 0;
	return result;
}

EXPORT ssize_t write(int fd, const void *p, size_t n) {
	CALL(OUT, 0, ONE(p, n), 1);
	return is_kernels(&c, &result) ? counted(&c, REAL(write)(fd, p, n)) : result;
}

EXPORT ssize_t writev(int fd, const struct iovec *vector, int count) {
	CALL(OUT, 0, vector, count);
	return is_kernels(&c, &result) ? counted(&c, REAL(writev)(fd, vector, count)) : result;
}

EXPORT ssize_t sendto(int fd, const void *p, size_t n, int flags, __CONST_SOCKADDR_ARG to, socklen_t length) {
	CALL(OUT, flags, ONE(p, n), 1);
	return is_kernels(&c, &result) ? counted(&c, REAL(sendto)(fd, p, n, flags, to, length)) : result;
}

EXPORT ssize_t send(int fd, const void *p, size_t n, int flags) { return sendto(fd, p, n, flags, (struct sockaddr *)NULL, 0); }

static void release_passed(struct msghdr m) {
	for (struct cmsghdr *h = m.msg_control ? CMSG_FIRSTHDR(&m) : NULL; h; h = CMSG_NXTHDR(&m, h)) {
		size_t room = m.msg_controllen - (size_t)((char *)h - (char *)m.msg_control);
		if (h->cmsg_level != SOL_SOCKET || h->cmsg_type != SCM_RIGHTS || h->cmsg_len > room) continue;
		for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= h->cmsg_len; at += sizeof(int)) {
			int passed;
			memcpy(&passed, CMSG_DATA(h) + at, sizeof passed);
			release(passed);
		}
	}
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *m, int flags) {
	if (m && m->msg_controllen > 0) {
		release(fd);
		release_passed(*m);
	}
	if (state_of(fd) < COUNTED || !m) return REAL(sendmsg)(fd, m, flags);
	CALL(OUT, flags, m->msg_iov, m->msg_iovlen);
	return is_kernels(&c, &result) ? counted(&c, REAL(sendmsg)(fd, m, flags)) : result;
}

static char *_Atomic spare_piece;

// Sends a file in pieces. Whatever stops the first, but for the socket, is the kernel's to report.
static ssize_t copy_file(int fd, int file, off_t *offset, size_t count) {
	char *piece = atomic_exchange(&spare_piece, NULL);
	if (!piece && (piece = mmap(NULL, FILE_PIECE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) == MAP_FAILED) return SDPRUN_NOT_OURS;
	off_t start = offset ? *offset : lseek(file, 0, SEEK_CUR);
	ssize_t done = 0, got = 0, sent = 0;
	while (sent == got && (size_t)done < count && done < INT_MAX - FILE_PIECE) {
		got = pread(file, piece, count - (size_t)done < FILE_PIECE ? count - (size_t)done : FILE_PIECE, start + done);
		sent = got > 0 ? write(fd, piece, (size_t)got) : got == 0 ? 0 : SDPRUN_NOT_OURS;
		if (sent <= 0) break;
		done += sent;
	}
	if ((piece = atomic_exchange(&spare_piece, piece))) munmap(piece, FILE_PIECE);
	if (offset) {
		*offset += done;
	} else if (done > 0) {
		lseek(file, start + done, SEEK_SET);
	}
	return done > 0 ? done : sent;
}

EXPORT ssize_t sendfile(int fd, int file, off_t *offset, size_t count) {
	release(file);
	if (state_of(fd) == COUNTED) adopt_if_due(fd);
	struct call c = {.fd = fd, .direction = OUT, .counting = state_of(fd) == COUNTED};
	if (state_of(fd) >= ADOPTED) {
		ssize_t result = copy_file(fd, file, offset, count);
		if (result != SDPRUN_NOT_OURS) return result;
		release(fd);
	}
	if (c.counting) descriptors[fd].under_way++;
	return counted(&c, REAL(sendfile)(fd, file, offset, count));
}

EXPORT __typeof__(sendfile) sendfile64 __attribute__((alias("sendfile")));

EXPORT int shutdown(int fd, int how) {
	struct visit v;
	long result = SDPRUN_NOT_OURS;
	if (how >= SHUT_RD && how <= SHUT_RDWR && enter_for(&v, fd, IN)) result = leave(&v, engine.shutdown(fd, how != SHUT_WR, how != SHUT_RD));
	return result == SDPRUN_NOT_OURS ? REAL(shutdown)(fd, how) : (int)result;
}

static long unread(int fd) {
	struct visit v;
	return enter_for(&v, fd, IN) ? leave(&v, engine.unread(fd)) : SDPRUN_NOT_OURS;
}

bool has_unread(int fd) { return unread(fd) > 0; }

EXPORT int ioctl(int fd, unsigned long request, ...) {
	va_list arguments;
	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);
	va_end(arguments);
	if (request == FIOASYNC || request == SIOCATMARK) release(fd);
	long n = request == FIONREAD && argument ? unread(fd) : SDPRUN_NOT_OURS;
	if (n < 0) return REAL(ioctl)(fd, request, argument);
	*(int *)argument = (int)n;
	return 0;
}

// These are what _FORTIFY_SOURCE calls.
_Noreturn void __chk_fail(void);

EXPORT ssize_t __read_chk(int fd, void *p, size_t n, size_t room) {
	if (n > room) __chk_fail();
	return read(fd, p, n);
}

EXPORT ssize_t __recvfrom_chk(int fd, void *p, size_t n, size_t room, int flags, struct sockaddr *from, socklen_t *length) {
	if (n > room) __chk_fail();
	return recvfrom(fd, p, n, flags, from, length);
}

EXPORT ssize_t __recv_chk(int fd, void *p, size_t n, size_t room, int flags) { return __recvfrom_chk(fd, p, n, room, flags, NULL, NULL); }

// These are left to TCP.

EXPORT ssize_t splice(int from, off64_t *from_offset, int to, off64_t *to_offset, size_t n, unsigned flags) {
	release(from);
	release(to);
	return REAL(splice)(from, from_offset, to, to_offset, n, flags);
}

EXPORT int recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout) {
	release(fd);
	return REAL(recvmmsg)(fd, messages, count, flags, timeout);
}

EXPORT int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags) {
	release(fd);
	for (unsigned i = 0; messages && i < count; i++) release_passed(messages[i].msg_hdr);
	return REAL(sendmmsg)(fd, messages, count, flags);
}

EXPORT ssize_t preadv2(int fd, const struct iovec *vector, int count, off_t offset, int flags) {
	release(fd);
	return REAL(preadv2)(fd, vector, count, offset, flags);
}

EXPORT ssize_t pwritev2(int fd, const struct iovec *vector, int count, off_t offset, int flags) {
	release(fd);
	return REAL(pwritev2)(fd, vector, count, offset, flags);
}

// The kernel's counts show a raw write. A raw read must find the link's bytes on the socket.
__attribute__((no_sanitize_address)) EXPORT long syscall(long number, ...) {
	long a[6];
	va_list arguments;
	va_start(arguments, number);
	for (int i = 0; i < 6; i++) a[i] = va_arg(arguments, long);
	va_end(arguments);
	bool reads = number == SYS_read || number == SYS_readv || number == SYS_preadv2 || number == SYS_splice ||
		number == SYS_recvfrom || number == SYS_recvmsg || number == SYS_recvmmsg;
	if (reads && state_of((int)a[0]) >= ADOPTED && !is_inside()) release((int)a[0]);
	return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

EXPORT __typeof__(preadv2) preadv64v2 __attribute__((alias("preadv2")));
EXPORT __typeof__(pwritev2) pwritev64v2 __attribute__((alias("pwritev2")));
