//go:build linux && cgo

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "_cgo_export.h"

struct waiter {
	int fd;
	uintptr_t callback;
};

static void *await_readable(void *argument) {
	struct waiter w = *(struct waiter *)argument;
	free(argument);
	struct pollfd p = {.fd = w.fd, .events = POLLIN};
	while (poll(&p, 1, -1) < 0 && errno == EINTR)
		;
	sdpnetReadable(w.callback);
	return NULL;
}

int sdpnet_on_readable(int fd, uintptr_t callback) {
	struct waiter *w = malloc(sizeof *w);
	if (!w)
		return ENOMEM;
	*w = (struct waiter){fd, callback};
	pthread_attr_t attr;
	pthread_attr_init(&attr);
	pthread_attr_setdetachstate(&attr, PTHREAD_CREATE_DETACHED);

	// The thread inherits this mask, and so leaves signals to Go's threads.
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_t thread;
	int result = pthread_create(&thread, &attr, await_readable, w);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attr);
	if (result)
		free(w);
	return result;
}
