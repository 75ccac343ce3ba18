package inspect

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

const (
	namePrefix = "@sdpnet-ls/"

	// patience bounds each side's wait for the other, which may be stopped.
	patience = 2 * time.Second

	maxReport = 64 << 20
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
	p := describe()
	if len(os.Args) > 0 {
		p.Command = filepath.Base(os.Args[0])
	}
	_ = json.NewEncoder(c).Encode(p) // the caller's loss
}

func peer(c *net.UnixConn) (cred *unix.Ucred, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, err
	}
	ctlErr := raw.Control(func(fd uintptr) { cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return cred, cmp.Or(ctlErr, err)
}

// List asks every process in this network namespace that will tell us. One that
// is stopped, or is another user's, is left out.
func List(ctx context.Context) ([]Process, error) {
	names, err := serverNames()
	if err != nil {
		return nil, err
	}
	var (
		mu    sync.Mutex
		found []Process
		wg    sync.WaitGroup
		slots = make(chan struct{}, 32)
	)
	for _, name := range names {
		slots <- struct{}{}
		wg.Go(func() {
			defer func() { <-slots }()
			if p, err := query(ctx, name); err == nil && len(p.Conns)+len(p.Listeners) > 0 {
				mu.Lock()
				defer mu.Unlock()
				found = append(found, p)
			}
		})
	}
	wg.Wait()
	slices.SortFunc(found, func(a, b Process) int { return cmp.Compare(a.PID, b.PID) })
	return found, ctx.Err()
}

func serverNames() ([]string, error) {
	return namesIn(func() ([]byte, error) {
		return os.ReadFile("/proc/thread-self/net/unix") // the main thread may be in another namespace
	})
}

// namesIn finds the servers in the kernel's table of Unix sockets. That is no
// snapshot: a row can be skipped when another socket closes during the reading.
func namesIn(readTable func() ([]byte, error)) ([]string, error) {
	const readings = 4
	var names []string
	for range readings {
		table, err := readTable()
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(string(table)) {
			if f := strings.Fields(line); len(f) == 8 && strings.HasPrefix(f[7], namePrefix) {
				names = append(names, f[7])
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func query(ctx context.Context, name string) (p Process, err error) {
	c, err := new(net.Dialer).DialContext(ctx, "unix", name)
	if err != nil {
		return p, err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { c.Close() })()
	cred, err := peer(c.(*net.UnixConn))
	if err == nil {
		err = c.SetDeadline(time.Now().Add(patience))
	}
	if err == nil {
		err = json.NewDecoder(io.LimitReader(c, maxReport)).Decode(&p)
	}
	if err != nil {
		return p, err
	}
	// Who it is, we take from the kernel. The rest is only its word.
	p.PID, p.UID = int(cred.Pid), int(cred.Uid)
	return p, nil
}
