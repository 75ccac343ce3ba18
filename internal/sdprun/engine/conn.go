//go:build sdprun && linux

package main

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/stream"
	"github.com/sdpnet/sdpnet/sdp"
)

// conns are the adopted connections, by their descriptors.
var (
	conns   [limit]atomic.Pointer[conn]
	adopted atomic.Int32
)

type conn struct {
	socket *socket
	stream *stream.Outside
	record status.ConnRecord

	sending sync.Mutex
	bufs    [][]byte

	calls atomic.Uint32

	// A look finds nothing while these are equal, so an idle connection costs a waiter little.
	changes, quietAt atomic.Uint64

	member   atomic.Pointer[member]
	awaiting atomic.Bool // a goroutine waits for its link

	mu               sync.Mutex
	waiters          []*waiter // that have had it in a list
	lapAt, poorSince time.Time // a lap is lapCalls

	ending sync.Mutex
}

var errBypassed = errors.New("some of its bytes have not passed through the shim")

func adopt(from *connection) error {
	s, err := newSocket(int(from.fd), uint64(from.cookie))
	if err != nil {
		return err
	}
	at, err := host.TCPOffsets(rawSocket{s}, bool(from.dialed))
	switch {
	case err != nil:
		return err
	case !at.Open:
		return unix.ENOTCONN
	case at.Read != uint64(from.read) || at.Written != uint64(from.written):
		return errBypassed
	}
	inner, err := cm.Adopt(s, bool(from.dialed), int(from.calls), settings)
	if err != nil {
		return fmt.Errorf("%v: %w", s.remote, err)
	}
	c := &conn{socket: s, stream: stream.NewOutside(inner, s.fd, at.Read, at.Written)}
	c.record = status.ConnRecord{Source: inner, Transport: inner.Offered(), Local: s.local, Remote: s.remote}
	c.record.Add()
	conns[s.fd].Store(c)
	adopted.Add(1)
	go c.stream.Follow(c.changed)
	return nil
}

// changed has those who wait for c look again.
func (c *conn) changed() {
	c.changes.Add(1)
	if m := c.member.Load(); m != nil {
		m.set.stir(m)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, w := range c.waiters {
		w.wake()
	}
}

func (c *conn) addWaiter(w *waiter) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(c.waiters, w) {
		c.waiters = append(c.waiters, w)
	}
}

// look reports whether c is ready, and whether it may become so with no call of changed.
// The stamp grows with whatever a program may take for an edge.
func (c *conn) look(w *waiter) (ready, lively bool, stamp uint64) {
	changes := c.changes.Load()
	if changes == c.quietAt.Load() {
		return false, false, 0
	}
	var o stream.Outlook
	if w.arming {
		o = c.stream.Look(func(leg *sdp.Leg, l link.Link) { w.arm(c, leg, l) })
	} else {
		o = c.stream.Look(nil)
	}
	if o.Leg != nil {
		w.shared.hot++
	} else if !o.Ready {
		c.quietAt.Store(changes)
	}
	return o.Ready, o.Ready || o.Leg != nil, changes<<32 + o.Stamp
}

// await stands in for a thread that cannot have the bell.
func (c *conn) await(leg *sdp.Leg) {
	if !c.awaiting.Swap(true) {
		go func() {
			leg.AwaitBytes()
			c.awaiting.Store(false)
			c.changed()
		}()
	}
}

func (c *conn) shutdown(read, write bool) (err error) {
	if write {
		err = c.stream.CloseWrite()
	}
	if read && (err == nil || errors.Is(err, unix.ENOTCONN)) {
		// The kernel refuses the second half if the first has ended the connection.
		if readErr := c.stream.CloseRead(); !write {
			err = readErr
		}
	}
	return err
}

// end returns once the kernel alone has the connection. If its stream cannot go on there, it is reset.
func (c *conn) end(how int) {
	c.ending.Lock()
	defer c.ending.Unlock()
	if conns[c.socket.fd].Load() != c {
		return
	}
	if how == release {
		if err := c.stream.Detach(); err != nil {
			settings.Log.Debug("sdpnet: resetting a connection that cannot go back to TCP", "remote", c.socket.remote, "reason", err)
			c.stream.Reset()
		}
	}
	c.stream.Leave(how == closeCopy)
	c.watch(0, nil)
	conns[c.socket.fd].Store(nil)
	adopted.Add(-1)
	c.record.Remove()
}

// serveChildren returns the socket on which forked children claim connections, or -1.
func serveChildren() int {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1
	}
	go func() {
		for {
			var asked claim
			control := make([]byte, unix.CmsgSpace(4))
			_, n, _, _, err := unix.Recvmsg(pair[0], bytesOfClaim(&asked), control, unix.MSG_CMSG_CLOEXEC)
			if errors.Is(err, unix.EBADF) || errors.Is(err, unix.ENOTSOCK) {
				return
			}
			go answer(asked, control[:max(n, 0)])
		}
	}()
	return pair[1]
}

func answer(asked claim, control []byte) {
	if c := conns[asked.fd%limit].Load(); c != nil && c.socket.cookie == uint64(asked.cookie) {
		c.end(release)
	}
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			_ = unix.Shutdown(fd, unix.SHUT_RDWR) // another child may have a copy
			unix.Close(fd)
		}
	}
}
