//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// These steps use the descriptor, so direct connections get no script with them.

func (e *end) raw() syscall.RawConn { return must(e.Conn.(syscall.Conn).SyscallConn()) }

func (c *composer) descriptor(m *model) {
	steps := []func(*model){c.rawRead, c.rawRead, c.rawTransfer, c.control, c.control, c.request, c.request, c.rawWrite}
	steps[c.IntN(len(steps))](m)
}

// rawRead reads some of the unread bytes inside RawConn.Read.
func (c *composer) rawRead(m *model) {
	if !m.canRead() || m.unread == 0 {
		return
	}
	n := max(c.size(m.unread), 1)
	m.unread -= n
	c.add(m, fmt.Sprintf("RawConn.Read(%d)", n), func(e *end) string { return e.report(0, e.in.Receive(descriptorIO{e.raw()}, n, n)) })
}

// rawTransfer has RawConn.Read wait for the peer's Write.
func (c *composer) rawTransfer(m *model) {
	if !m.canRead() || !m.peer.canWrite() {
		return
	}
	n, unread := 1+c.size(1<<20), m.unread
	m.unread = 0
	c.add(m, fmt.Sprintf("RawConn.Read of the peer's Write(%d)", n), func(e *end) string {
		return together(
			func() string { return e.report(0, e.in.Receive(descriptorIO{e.raw()}, unread+n, 64<<10)) },
			func() string { return e.report(0, e.peer.out.Send(e.peer, n, n)) })
	})
}

func (c *composer) rawWrite(m *model) {
	n := c.size(max(c.slack-m.peer.unread, 0))
	if !m.canWrite() || n == 0 {
		return
	}
	m.peer.unread += n
	name := []string{"RawConn.Write", "write inside Control"}[c.IntN(2)]
	c.add(m, fmt.Sprintf("%s(%d)", name, n), func(e *end) string {
		var w io.Writer = controlIO{e.raw()}
		if name == "RawConn.Write" {
			w = descriptorIO{e.raw()}
		}
		return e.report(0, e.out.Send(w, n, n))
	})
}

// control sets an option, whatever is unread.
func (c *composer) control(m *model) {
	c.add(m, "Control", func(e *end) string {
		var err error
		if failed := inControl(e.raw(), func(fd int) { err = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) }); failed != nil {
			err = failed
		}
		return e.report(0, err)
	})
}

// request has the peer make one Write, which is counted, peeked at and partly read inside
// Control. Nothing is written behind it, so it can always leave the link.
func (c *composer) request(m *model) {
	if !m.readWaits() || !m.peer.canWrite() {
		return
	}
	n := 1 + c.size(4000)
	part := c.IntN(n + 1)
	m.unread = n - part
	c.add(m, fmt.Sprintf("FIONREAD, MSG_PEEK and read(%d) of the peer's Write(%d)", part, n), func(e *end) string {
		if err := e.peer.out.Send(e.peer, n, n); err != nil {
			return e.report(0, err)
		}
		var count int
		var peekErr error
		err := inControl(e.raw(), func(fd int) {
			for giveUp := time.Now().Add(testenv.Patience() / 2); count < n && time.Now().Before(giveUp); time.Sleep(100 * time.Microsecond) {
				count, _ = unix.IoctlGetInt(fd, unix.SIOCINQ)
			}
			peeked, ahead := make([]byte, n), e.in
			if _, _, peekErr = unix.Recvfrom(fd, peeked, unix.MSG_PEEK); peekErr == nil {
				_, peekErr = ahead.Write(peeked)
			}
		})
		return e.report(int64(count), errors.Join(err, peekErr, e.in.Receive(controlIO{e.raw()}, part, n)))
	})
}
