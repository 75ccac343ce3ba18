// Signs and marks, as docs/protocol.md has them under "Finding the other end".
#include "shim.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/un.h>

enum { USUAL_HOPS = 64, MARK_LOCAL = 132, MARK_DIRECTORY = 223, MAX_ROUTERS = 15, SIGNS = 2, FIRST_HIGH = 64 };

enum kind { OURS, SHIMMED };

atomic_int dials_to_shims;
static atomic_int first_to_shim;

static int option(int fd, int level, int name) {
	int value = -1;
	getsockopt(fd, level, name, &value, &(socklen_t){sizeof value});
	return value;
}

uint64_t cookie_of(int fd) {
	uint64_t cookie = 0;
	getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){sizeof cookie});
	return cookie;
}

// The low numbers are left to the program.
int lift(int fd) {
	if (fd < 0 || fd >= FIRST_HIGH) return fd;
	int high = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, FIRST_HIGH);
	REAL(close)(fd);
	return high;
}

static bool is_tcp(int fd) { return in_range(fd) && option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP; }

static void become(int fd, enum state state) {
	for (int used = descriptors_used; used <= fd && !atomic_compare_exchange_weak(&descriptors_used, &used, fd + 1);) {}
	descriptors[fd].state = state;
}

static void count_from_now(int fd, bool dialed, bool greets) {
	struct descriptor *d = &descriptors[fd];
	d->dialed = dialed;
	d->greets = greets;
	d->cookie = cookie_of(fd);
	d->children = children;
	d->read = d->written = d->calls = d->under_way = 0;
	d->held = 0;
	become(fd, COUNTED);
}

// Gives fd each name of one kind of sign in turn, until use succeeds.
static bool try_signs(int fd, enum kind kind, uint32_t inode, __typeof__(bind) *use) {
	for (int i = 0; i < SIGNS; i++) {
		struct sockaddr_un name = {.sun_family = AF_UNIX};
		int n = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "%s/%u/%d", kind == OURS ? "sdpnet" : "sdprun", inode, i);
		if (use(fd, (struct sockaddr *)&name, (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)n)) == 0) return true;
	}
	return false;
}

static struct sign new_sign(enum kind kind, uint32_t inode) {
	int fd = lift(REAL(socket)(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
	REAL(shutdown)(fd, SHUT_RD);
	try_signs(fd, kind, inode, bind); // if both are taken, others hold them for us
	return (struct sign){fd, cookie_of(fd)};
}

static void put_up_signs(int listener) {
	if (!in_range(listener) || state_of(listener) != PLAIN) return;
	struct sign *signs = descriptors[listener].signs;
	struct stat st;
	signs[OURS].fd = signs[SHIMMED].fd = -1;
	if (is_tcp(listener) && fstat(listener, &st) == 0) {
		keep_engine_in_reach();
		signs[SHIMMED] = new_sign(SHIMMED, (uint32_t)st.st_ino);
		signs[OURS] = new_sign(OURS, (uint32_t)st.st_ino);
	}
	become(listener, LISTENING);
}

// An address as sock_diag wants it. The family is AF_INET also for a mapped one.
struct end {
	uint8_t family;
	uint16_t port;
	uint32_t ip[4];
};

static struct end end_of(const struct sockaddr *address, socklen_t length) {
	struct end e = {0};
	union { struct sockaddr_in v4; struct sockaddr_in6 v6; } a = {0};
	if (address) memcpy(&a, address, length < sizeof a ? length : sizeof a);
	if (a.v4.sin_family == AF_INET) return (struct end){AF_INET, a.v4.sin_port, {a.v4.sin_addr.s_addr}};
	if (a.v6.sin6_family != AF_INET6) return e;
	if (IN6_IS_ADDR_V4MAPPED(&a.v6.sin6_addr)) return (struct end){AF_INET, a.v6.sin6_port, {a.v6.sin6_addr.s6_addr32[3]}};
	e = (struct end){AF_INET6, a.v6.sin6_port, {0}};
	memcpy(e.ip, &a.v6.sin6_addr, sizeof e.ip);
	return e;
}

// Returns the inode of the socket that would accept at an address, if that were local, or zero.
static uint32_t listener_at(struct end to) {
	struct { struct nlmsghdr header; struct inet_diag_req_v2 body; } request = {
		{.nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
		{.sdiag_family = to.family, .sdiag_protocol = IPPROTO_TCP, .idiag_states = UINT32_MAX,
		 .id = {.idiag_sport = to.port, .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
	};
	memcpy(request.body.id.idiag_src, to.ip, sizeof to.ip);
	struct { struct nlmsghdr header; struct inet_diag_msg body; } reply;
	int fd = REAL(socket)(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
	if (fd < 0) return 0;
	bool found = REAL(write)(fd, &request, sizeof request) > 0 && REAL(read)(fd, &reply, sizeof reply) == sizeof reply &&
		reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
	REAL(close)(fd);
	return found ? reply.body.idiag_inode : 0;
}

static bool has_sign(enum kind kind, uint32_t inode) {
	int fd = inode ? REAL(socket)(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
	if (fd < 0) return false;
	bool has = try_signs(fd, kind, inode, REAL(connect));
	REAL(close)(fd);
	return has;
}

// Between two programs under sdprun, each write holds its thread up until it has been read. That
// pays only for a lone conversation, so a second one keeps both on TCP, unless the first has moved.
static bool joins_others(int fd) {
	if (descriptors[fd].meets_shim) return true;
	descriptors[fd].meets_shim = true;
	become(fd, PLAIN); // so that close_range comes to it
	if (dials_to_shims++ == 0) {
		first_to_shim = fd;
		return false;
	}
	int first = first_to_shim;
	if (descriptors[first].meets_shim && state_of(first) == COUNTED) release(first);
	return true;
}

static void mark_if_ours(int fd, struct end to) {
	if (!to.family || state_of(fd) != PLAIN || !is_tcp(fd) || descriptors[fd].pinned) return;
	uint32_t listener = listener_at(to);
	if (!has_sign(OURS, listener) || (!eager && has_sign(SHIMMED, listener) && joins_others(fd))) return;
	int level = to.family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6, name = to.family == AF_INET ? IP_TTL : IPV6_UNICAST_HOPS;
	if (option(fd, level, name) == USUAL_HOPS && REAL(setsockopt)(fd, level, name, &(int){MARK_LOCAL}, sizeof(int)) == 0) {
		count_from_now(fd, true, false);
	}
}

static void count_if_marked(int fd) {
	struct sockaddr_in6 peer;
	socklen_t length = sizeof peer;
	if (!in_range(fd) || getpeername(fd, (struct sockaddr *)&peer, &length) != 0) return;
	bool v4 = end_of((struct sockaddr *)&peer, length).family == AF_INET;
	int hops = v4 ? option(fd, IPPROTO_IP, IP_MULTICAST_TTL) : option(fd, IPPROTO_IPV6, IPV6_MULTICAST_HOPS);
	bool greets = has_directory && hops <= MARK_DIRECTORY && hops >= MARK_DIRECTORY - MAX_ROUTERS;
	if ((hops == MARK_LOCAL || greets) && is_tcp(fd)) count_from_now(fd, false, greets);
}

EXPORT int socket(int domain, int type, int protocol) {
	int fd = REAL(socket)(domain, type, protocol);
	forget(fd);
	return fd;
}

EXPORT int listen(int fd, int backlog) {
	int result = REAL(listen)(fd, backlog), saved = errno;
	if (result == 0) put_up_signs(fd);
	errno = saved;
	return result;
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t length) {
	int saved = errno;
	if (state_of(fd) >= ADOPTED) release(fd);
	mark_if_ours(fd, end_of(address.__sockaddr__, length));
	errno = saved;
	return REAL(connect)(fd, address, length);
}

EXPORT int accept4(int listener, __SOCKADDR_ARG address, socklen_t *length, int flags) {
	int fd = REAL(accept4)(listener, address, length, flags), saved = errno;
	if (fd < 0) return fd;
	forget(fd);
	put_up_signs(listener); // it may have been inherited
	count_if_marked(fd);
	errno = saved;
	return fd;
}

EXPORT int accept(int listener, __SOCKADDR_ARG address, socklen_t *length) { return accept4(listener, address, length, 0); }

// These act on the bytes that pass the socket, which a link would not honour.
static bool changes_bytes(int level, int name) {
	if (level == IPPROTO_TCP) return name == TCP_ULP || name == TCP_REPAIR || name == TCP_INQ;
	return level == SOL_SOCKET && (name == SO_RCVLOWAT || name == SO_PEEK_OFF || name == SO_MAX_PACING_RATE || name == SO_ZEROCOPY ||
		name == SO_TIMESTAMP || name == SO_TIMESTAMPNS || name == SO_TIMESTAMPING || name == SO_ATTACH_FILTER);
}

EXPORT int setsockopt(int fd, int level, int name, const void *value, socklen_t length) {
	if (changes_bytes(level, name)) release(fd);
	return REAL(setsockopt)(fd, level, name, value, length);
}
