//go:build sdprun && linux

package main

// #include "../shim/engine.h"
import "C"

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
)

// shim.h declares and describes these functions.

const (
	limit   = C.SDPRUN_LIMIT
	notOurs = C.SDPRUN_NOT_OURS

	closeCopy = C.SDPRUN_CLOSE_COPY
	release   = C.SDPRUN_RELEASE
)

type (
	connection   = C.struct_sdprun_connection
	sharedWaiter = C.struct_sdprun_waiter
	claim        = C.struct_sdprun_claim
)

// descriptors is kept by cmd/sdprun/_runtime.
//
//go:linkname descriptors internal/runtime/syscall/linux.Descriptors
var descriptors C.struct_sdprun_descriptors

var settings *config.Config

//export sdprun_start
func sdprun_start(name *C.char, env **C.char, table *C.uintptr_t) C.int {
	// Servers overwrite their first arguments and environment with a title.
	os.Args = []string{C.GoString(name)}
	for _, variable := range os.Environ() {
		key, _, _ := strings.Cut(variable, "=")
		_ = os.Unsetenv(key) // Clearenv would reach the program's
	}
	for ; *env != nil; env = (**C.char)(unsafe.Add(unsafe.Pointer(env), unsafe.Sizeof(env))) {
		key, value, _ := strings.Cut(C.GoString(*env), "=")
		_ = os.Setenv(key, value) // it was a variable before
	}
	if config.RandomMoves {
		config.SetMoves(os.Getenv("SDPNET_TEST_MOVE"))
	}
	runtime.GOMAXPROCS(ownProcs)
	debug.SetGCPercent(100)
	*table = C.uintptr_t(uintptr(unsafe.Pointer(&descriptors)))
	var err error
	if settings, err = config.Default(); err != nil {
		_, _ = os.Stderr.WriteString("sdprun: " + err.Error() + ", so the program stays on TCP\n")
		return -1
	}
	return C.int(serveChildren())
}

//export sdprun_adopt
func sdprun_adopt(c *connection) C.bool {
	err := adopt(c)
	if err != nil {
		settings.Log.Debug("sdpnet: staying on TCP", "descriptor", int(c.fd), "reason", err)
	}
	return err == nil
}

func result(n int, err error) C.long {
	if err == nil || errors.Is(err, io.EOF) {
		return C.long(n)
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return -C.long(errno)
	}
	if errors.Is(err, net.ErrClosed) {
		return notOurs
	}
	return -C.long(unix.ECONNRESET)
}

func bytesOf(v C.struct_iovec) []byte { return unsafe.Slice((*byte)(v.iov_base), v.iov_len) }

//export sdprun_receive
func sdprun_receive(fd C.int, p *C.struct_iovec, peek C.bool) C.long {
	c := conns[fd].Load()
	if c == nil || c.givesUp() {
		return notOurs
	}
	return result(c.stream.Receive(bytesOf(*p), bool(peek)))
}

//export sdprun_send
func sdprun_send(fd C.int, vector *C.struct_iovec, count C.int) C.long {
	c := conns[fd].Load()
	if c == nil || c.givesUp() {
		return notOurs
	}
	c.sending.Lock()
	defer c.sending.Unlock()
	c.bufs = c.bufs[:0]
	total := 0
	for _, v := range unsafe.Slice(vector, count) {
		if v.iov_len > 0 {
			c.bufs, total = append(c.bufs, bytesOf(v)), total+int(v.iov_len)
		}
	}
	defer clear(c.bufs) // the program may unmap them, and Go then map its heap there
	return result(c.stream.Send(c.bufs, total))
}

//export sdprun_unread
func sdprun_unread(fd C.int) C.long {
	if c := conns[fd].Load(); c != nil {
		return C.long(c.stream.Unread())
	}
	return notOurs
}

//export sdprun_shutdown
func sdprun_shutdown(fd C.int, read, write C.bool) C.long {
	c := conns[fd].Load()
	if c == nil {
		return notOurs
	}
	return result(0, c.shutdown(bool(read), bool(write)))
}

//export sdprun_end
func sdprun_end(fd C.int, how C.enum_sdprun_end) {
	if c := conns[fd].Load(); c != nil {
		c.end(int(how))
	}
}

//export sdprun_watch
func sdprun_watch(epoll, fd C.int, event unsafe.Pointer) {
	if c := conns[fd].Load(); c != nil {
		c.watch(int(epoll), (*unix.EpollEvent)(event))
	}
}

//export sdprun_forget_set
func sdprun_forget_set(epoll C.int) { sets[epoll].Store(nil) }

//export sdprun_add_waiter
func sdprun_add_waiter(w *sharedWaiter) { addWaiter(w) }

//export sdprun_look_set
func sdprun_look_set(w *sharedWaiter, arm C.bool, epoll C.int, events unsafe.Pointer, have, room C.int) C.int {
	s := sets[epoll].Load()
	if s == nil {
		w.hot = 0
		return have
	}
	return C.int(len(s.look(waiterOf(w, bool(arm)), unsafe.Slice((*unix.EpollEvent)(events), room)[:have])))
}

//export sdprun_look_list
func sdprun_look_list(w *sharedWaiter, arm C.bool, list *C.struct_pollfd, count C.int) C.int {
	return C.int(lookAtList(waiterOf(w, bool(arm)), unsafe.Slice((*unix.PollFd)(unsafe.Pointer(list)), count)))
}

func asleep(w *sharedWaiter) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&w.asleep)) }

func setDescriptors(w *sharedWaiter, ear, signals int) { w.ear, w.signals = C.int(ear), C.int(signals) }

func setID(w *sharedWaiter, id int) { w.id = C.int(id) }

func bytesOfClaim(c *claim) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c))
}
