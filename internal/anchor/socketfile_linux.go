package anchor

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// The socket files of a rendezvous directory. Someone else may replace any of them
// at any time, so each is opened once, without following links, and is then used
// through its descriptor.

// A file has a name that starts with unfinished until it is ready to be knocked at.
const unfinished = ".sdpnet-"

func fileName(dialer netip.AddrPort) string {
	return netip.AddrPortFrom(dialer.Addr().WithZone(""), dialer.Port()).String()
}

// fileID is a file's device and inode.
type fileID [16]byte

// inode is a socket file that is held open.
type inode struct {
	fd int
	id fileID
}

func openInode(path string) (f inode, err error) {
	if f.fd, err = unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err != nil {
		return f, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	var st unix.Stat_t
	if err = unix.Fstat(f.fd, &st); err == nil && st.Mode&unix.S_IFMT != unix.S_IFSOCK {
		err = unix.ENOTSOCK
	}
	if err != nil {
		f.close()
		return f, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	binary.BigEndian.PutUint64(f.id[:], uint64(st.Dev)) //nolint:unconvert // it is narrower on MIPS
	binary.BigEndian.PutUint64(f.id[8:], st.Ino)
	return f, nil
}

func (f inode) close() { unix.Close(f.fd) }

// pathOf also gets around the limit on the length of a socket's address.
func pathOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func newUnixSocket(kind int) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err == nil && host.DescriptorsScarce(fd) {
		unix.Close(fd)
		return -1, errFewDescriptors
	}
	return fd, os.NewSyscallError("socket", err)
}

func (f inode) connect(kind int) (int, error) {
	fd, err := newUnixSocket(kind)
	if err != nil {
		return -1, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: pathOf(f.fd)}); err != nil {
		unix.Close(fd)
		if errors.Is(err, unix.ENOENT) {
			return -1, errNoProc
		}
		return -1, os.NewSyscallError("connect", err)
	}
	return fd, nil
}

// connectToSocketFile connects to where a dialer waits. The caller closes both results.
func connectToSocketFile(directory string, dialer netip.AddrPort) (fd int, f inode, err error) {
	if f, err = openInode(filepath.Join(directory, fileName(dialer))); err != nil {
		return -1, f, err
	}
	if fd, err = f.connect(unix.SOCK_STREAM); err != nil {
		f.close()
	}
	return fd, f, err
}

// socketFile is where a dialer waits.
type socketFile struct {
	listening int
	path      string
	id        fileID
}

var (
	errReplaced = errors.New("another process has replaced our socket file")
	errNoProc   = errors.New("/proc is not mounted")
)

func createSocketFile(directory string, dialer netip.AddrPort) (s socketFile, err error) {
	sweep(directory)
	if s.listening, err = newUnixSocket(unix.SOCK_STREAM); err != nil {
		return s, err
	}
	first := filepath.Join(directory, unfinished+rand.Text())
	s.path = filepath.Join(directory, fileName(dialer))
	if err = s.listenAt(first); err == nil {
		removeIfAbandoned(s.path)
		err = os.NewSyscallError("rename", unix.Renameat2(unix.AT_FDCWD, first, unix.AT_FDCWD, s.path, unix.RENAME_NOREPLACE))
	}
	if err != nil {
		_ = unix.Unlink(first) // it may never have been made
		unix.Close(s.listening)
	}
	return s, err
}

func (s *socketFile) listenAt(path string) error {
	directory, name := filepath.Split(path)
	parent, err := unix.Open(filepath.Clean(directory), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: directory, Err: err}
	}
	defer unix.Close(parent)
	if err := unix.Bind(s.listening, &unix.SockaddrUnix{Name: pathOf(parent) + "/" + name}); err != nil {
		if errors.Is(err, unix.ENOENT) {
			return errNoProc
		}
		return &fs.PathError{Op: "bind", Path: directory, Err: err}
	}
	if err := unix.Listen(s.listening, 1); err != nil {
		return os.NewSyscallError("listen", err)
	}
	f, err := openInode(path)
	if err != nil {
		return err
	}
	defer f.close()
	if err := s.checkBoundTo(f); err != nil {
		return err
	}
	s.id = f.id
	return os.Chmod(pathOf(f.fd), 0o666)
}

// checkBoundTo makes sure that f is the file that bind has made, by connecting to it.
func (s *socketFile) checkBoundTo(f inode) error {
	fd, err := f.connect(unix.SOCK_STREAM)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err != nil || int(cred.Pid) != os.Getpid() {
		return errReplaced
	}
	own, _, err := unix.Accept4(s.listening, unix.SOCK_CLOEXEC)
	if err != nil {
		return errReplaced
	}
	return unix.Close(own)
}

// acceptOne waits for one knock, and then closes s and removes its file.
func (s socketFile) acceptOne(ctx context.Context) (fd int, err error) {
	ctx, cancel := context.WithTimeout(ctx, waitFor)
	defer cancel()
	file, release := adopt(ctx, s.listening)
	defer release()
	defer unix.Unlink(s.path)    //nolint:errcheck // a sweep will, if this cannot
	raw, _ := file.SyscallConn() // fails only for a nil file
	if raw.Read(func(listening uintptr) bool {
		fd, _, err = unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		return !errors.Is(err, unix.EAGAIN)
	}) != nil {
		return -1, ErrNobodyCame
	}
	return fd, os.NewSyscallError("accept", err)
}

const sweepEvery = time.Second

var sweeps struct {
	sync.Mutex
	last map[string]time.Time // by directory
}

// sweep removes the files of dialers that died while they waited.
func sweep(directory string) {
	sweeps.Lock()
	due := time.Since(sweeps.last[directory]) >= sweepEvery
	if due {
		if sweeps.last == nil || len(sweeps.last) >= maxNeighbors {
			sweeps.last = map[string]time.Time{}
		}
		sweeps.last[directory] = time.Now()
	}
	sweeps.Unlock()
	if !due {
		return
	}
	entries, _ := os.ReadDir(directory) // making our own file gives the error
	for _, e := range entries {
		if _, err := netip.ParseAddrPort(e.Name()); err == nil || strings.HasPrefix(e.Name(), unfinished) {
			removeIfAbandoned(filepath.Join(directory, e.Name()))
		}
	}
}

// removeIfAbandoned asks with a datagram socket, which one that waits never notices.
func removeIfAbandoned(path string) {
	f, err := openInode(path)
	if err != nil {
		return
	}
	defer f.close()
	fd, err := f.connect(unix.SOCK_DGRAM)
	abandoned := errors.Is(err, unix.ECONNREFUSED)
	if err == nil {
		unix.Close(fd)
	} else if errors.Is(err, unix.EACCES) { // another user died before it had set the mode
		info, err := os.Stat(pathOf(f.fd))
		abandoned = err == nil && time.Since(info.ModTime()) > time.Minute
	}
	if abandoned {
		_ = unix.Unlink(path) // another process may have been faster
	}
}
