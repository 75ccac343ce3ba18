package status

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

const (
	namePrefix = "@sdpnet-ls/"

	// patience bounds each side's wait for the other, which may be stopped.
	patience = 2 * time.Second
)

type server struct{ l *net.UnixListener }

// startServer returns a server, which is dead if the socket cannot be had:
// connections matter more than the list of them.
func startServer() *server {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: namePrefix + rand.Text()})
	if err != nil {
		return &server{}
	}
	go func() {
		for {
			c, err := l.AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				time.Sleep(100 * time.Millisecond)
				continue
			}
			answer(c)
		}
	}()
	return &server{l}
}

func (s *server) stop() {
	if s.l != nil {
		s.l.Close()
	}
}

func answer(c *net.UnixConn) {
	defer c.Close()
	cred, err := peer(c)
	if err != nil || !host.IsOwnerOrRoot(cred.Uid) || c.SetDeadline(time.Now().Add(patience)) != nil {
		return
	}
	_ = json.NewEncoder(c).Encode(describe()) // the caller's loss
}

func peer(c *net.UnixConn) (cred *unix.Ucred, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, err
	}
	ctlErr := raw.Control(func(fd uintptr) { cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return cred, cmp.Or(ctlErr, err)
}
