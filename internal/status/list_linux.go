package status

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

const (
	maxReport = 256 << 20

	// maxQueries is how many processes are asked at once.
	maxQueries = 256
)

// Ask returns the answers to q, in the order of their PIDs.
func Ask(ctx context.Context, q Query) ([]Process, error) {
	s := &survey{Query: q, slots: make(chan struct{}, maxQueries), found: []Process{}}
	err := s.ask(ctx, 0)
	if !q.Everywhere || os.Geteuid() != 0 {
		return s.finish(ctx, err)
	}
	var own unix.Stat_t
	err = cmp.Or(err, unix.Stat("/proc/thread-self/ns/net", &own))
	seen := map[uint64]bool{own.Ino: true}
	paths, _ := filepath.Glob("/proc/[0-9]*/ns/net") // the pattern is well formed
	for _, path := range paths {
		// The process may have gone, or be out of reach.
		if fd, openErr := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0); openErr == nil {
			var ns unix.Stat_t
			if unix.Fstat(fd, &ns) == nil && !seen[ns.Ino] {
				seen[ns.Ino] = true
				err = cmp.Or(err, s.askIn(ctx, fd, ns.Ino))
			}
			unix.Close(fd)
		}
	}
	return s.finish(ctx, err)
}

// A survey gathers the reports of processes.
type survey struct {
	Query
	slots   chan struct{}
	reading sync.WaitGroup

	mu    sync.Mutex // guards found
	found []Process
}

func (s *survey) finish(ctx context.Context, err error) ([]Process, error) {
	s.reading.Wait()
	slices.SortFunc(s.found, func(a, b Process) int { return cmp.Compare(a.PID, b.PID) })
	return s.found, cmp.Or(err, ctx.Err())
}

// askIn is ask in another namespace.
func (s *survey) askIn(ctx context.Context, namespaceFD int, inode uint64) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // and the thread ends with this goroutine
		if unix.Setns(namespaceFD, unix.CLONE_NEWNET) != nil {
			done <- nil // root in a container usually may not
			return
		}
		done <- s.ask(ctx, inode)
	}()
	return <-done
}

// ask connects to the servers in the calling thread's namespace, and reads their
// reports in the background.
func (s *survey) ask(ctx context.Context, namespace uint64) error {
	names, err := serverNames()
	for _, name := range names {
		s.slots <- struct{}{}
		c, err := dial(name)
		s.reading.Go(func() {
			defer func() { <-s.slots }()
			if err != nil {
				return // it has just stopped serving
			}
			defer c.Close()
			if p, err := s.put(ctx, c); err == nil {
				p.Namespace = namespace
				s.mu.Lock()
				defer s.mu.Unlock()
				s.found = append(s.found, p)
			}
		})
	}
	return err
}

func dial(name string) (*host.UnixConn, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return host.NewUnixConn(fd), nil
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

var errNotChosen = errors.New("the query is for other processes")

// put puts q to one process. Who that is, we take from the kernel. The rest is
// only its word.
func (q Query) put(ctx context.Context, c *host.UnixConn) (Process, error) {
	defer context.AfterFunc(ctx, func() { c.Close() })()
	cred, err := c.Peer()
	if err != nil {
		return Process{}, err
	}
	r, chosen := q.requestFor(int(cred.Pid))
	if us := os.Geteuid(); !chosen || us != 0 && us != int(cred.Uid) {
		return Process{}, errNotChosen
	}
	who := Identity{PID: int(cred.Pid), UID: int(cred.Uid)}
	command, stopped := readStat(who.PID)
	p := Process{Listeners: []Listener{}, Conns: []Conn{}}
	if stopped {
		who.State = Stopped
	} else if err = c.SetDeadline(time.Now().Add(patience)); err == nil {
		_ = json.NewEncoder(c).Encode(r) // if the process has gone, the read says so
		err = json.NewDecoder(io.LimitReader(c, maxReport)).Decode(&p)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		who.State, err = Silent, nil
	}
	who.Command, who.Version = cmp.Or(p.Command, command), p.Version
	p.Identity = who
	if r.Command != "" && r.Command != who.Command {
		return p, errNotChosen
	}
	return p, err
}

// readStat returns what the kernel says of a process, or nothing if it is hidden.
func readStat(pid int) (command string, stopped bool) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, rest, _ := strings.Cut(string(text), "(")
	end := strings.LastIndex(rest, ") ")
	if end < 0 {
		return "", false
	}
	return rest[:end], strings.HasPrefix(rest[end:], ") T")
}
