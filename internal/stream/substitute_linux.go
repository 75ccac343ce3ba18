package stream

import (
	"errors"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp"
)

// substitute is a socket pair. A caller that reads through the descriptor is lent
// one end, after we have put the stream's next bytes in at the other.
type substitute struct{ lent, ours int }

func newSubstitute() (substitute, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return substitute{fds[0], fds[1]}, os.NewSyscallError("socketpair", err)
}

func (p substitute) close() {
	unix.Close(p.ours)
	unix.Close(p.lent)
}

// substitutes are those that nobody is using. The first is made with the process's first
// link, so that a stream goes on when the process has no descriptor left.
var substitutes struct {
	sync.Mutex
	kept bool
	free []substitute
}

func keepSubstitutes() error {
	p, err := newSubstitute()
	if err == nil {
		substitutes.Lock()
		defer substitutes.Unlock()
		substitutes.kept, substitutes.free = true, append(substitutes.free, p)
	}
	return err
}

func dropSubstitutes() {
	substitutes.Lock()
	defer substitutes.Unlock()
	for _, p := range substitutes.free {
		p.close()
	}
	substitutes.kept, substitutes.free = false, nil
}

var errNoSubstitute = errors.New("stream: every substitute is in use")

func takeSubstitute() (substitute, error) {
	substitutes.Lock()
	defer substitutes.Unlock()
	if last := len(substitutes.free) - 1; last >= 0 {
		p := substitutes.free[last]
		substitutes.free = substitutes.free[:last]
		return p, nil
	}
	p, err := newSubstitute()
	if err != nil {
		return p, errNoSubstitute
	}
	return p, nil
}

func (p substitute) giveBack() {
	substitutes.Lock()
	defer substitutes.Unlock()
	if substitutes.kept && len(substitutes.free) < runtime.NumCPU() {
		substitutes.free = append(substitutes.free, p)
	} else {
		p.close()
	}
}

// offer calls f with a socket that holds bytes, and returns what f did with it.
func offer(bytes []byte, f func(fd uintptr) bool) (o outcome, err error) {
	p, err := takeSubstitute()
	if err != nil {
		return o, err
	}
	if len(bytes) > scratchLen {
		setSendBuffer(p.ours, len(bytes))
	}
	loaded := 0
	if len(bytes) > 0 {
		if loaded, err = unix.Write(p.ours, bytes); err != nil {
			p.giveBack()
			return o, errNoSubstitute // the kernel is short of memory
		}
	}
	o, called := callTapped(p.lent, nil, f)
	if !called {
		o.done = f(uintptr(p.lent))
	}
	o.shown, o.taken = loaded, loaded
	return p.examine(o), nil
}

// offerLink calls f with an empty socket, whose syscall.Read gives the bytes of leg.
func offerLink(leg *sdp.Leg, f func(fd uintptr) bool) (o outcome, called bool) {
	p, err := takeSubstitute()
	if err != nil {
		return o, false
	}
	if o, called = callTapped(p.lent, leg, f); called && !o.onlyRead {
		return p.examine(o), true
	}
	p.giveBack()
	return o, called
}

// examine adds to o what a callback has done with p, and then gives p up.
func (p substitute) examine(o outcome) outcome {
	// One call says which of the rest are needed.
	polled := [...]unix.PollFd{{Fd: int32(p.lent), Events: unix.POLLIN}, {Fd: int32(p.ours), Events: unix.POLLIN}}
	_, err := unix.Poll(polled[:], 0)
	if err != nil || polled[0].Revents != 0 {
		o.shutRead = drain(p.lent, func(b []byte) { o.taken -= len(b) })
	}
	if err != nil || polled[1].Revents != 0 {
		o.shutWrite = drain(p.ours, func(b []byte) { o.written = append(o.written, b...) })
	}
	if o.shutRead || o.shutWrite {
		p.close()
	} else {
		p.giveBack()
	}
	return o
}

// offerLast calls f with a socket that has ended, by a reset if failed is set.
func offerLast(failed bool, f func(fd uintptr) bool) (o outcome, err error) {
	p, err := newSubstitute()
	if err != nil {
		return o, err
	}
	defer unix.Close(p.lent)
	if failed {
		_, _ = unix.Write(p.lent, []byte{0}) // a close with this unread is a reset
	}
	unix.Close(p.ours)
	o.done = f(uintptr(p.lent))
	pending, err := unix.GetsockoptInt(p.lent, unix.SOL_SOCKET, unix.SO_ERROR)
	o.tookError = err == nil && pending == 0
	return o, nil
}

// drain empties a socket into use, and reports whether it has been shut down.
func drain(fd int, use func([]byte)) (ended bool) {
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	for {
		n, _, err := unix.Recvfrom(fd, scratch[:], unix.MSG_DONTWAIT)
		if err != nil || n == 0 {
			return err == nil
		}
		use(scratch[:n])
	}
}
