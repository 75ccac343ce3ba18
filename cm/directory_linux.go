package cm

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// A directory is where processes of different network namespaces meet. They share no
// abstract names, and cannot look up each other's sockets.
//
// Someone else may replace any of its files at any time. So a socket file is opened once,
// without following links, and is then used through its descriptor.
type directory string

var (
	errNotYetShared = &config.Unavailable{
		Cause: "the peer has not yet been seen to share the rendezvous directory; the stream moves if it does",
	}
	errPlainBehindAddress = &config.Unavailable{
		Cause:  "the server does not use our rendezvous directory",
		Remedy: "on one host, mount the same directory at both ends with mode 777, and keep NAT from changing the client's address",
	}
	errReplaced = errors.New("another process has replaced our socket file")
	errNoProc   = errors.New("/proc is not mounted")
)

func explainDirectory(err error) error {
	if err == nil || isShortage(err) {
		return err
	}
	why := &config.Unavailable{Cause: "the rendezvous directory cannot be used", Err: err}
	if errors.Is(err, fs.ErrPermission) {
		why.Remedy = "give it mode 777"
	}
	return why
}

func newDirectoryDialer(a anchor, d directory, c claim, s *server) *pairing {
	p := newSHMDialer(a, d, c.token, s)
	if !s.hasShared() {
		p.why = errNotYetShared
	}
	g := p.expectGreeting(c.token[:], s.provedPlain)
	g.dropClaim = func() { _ = c.take() }
	made := time.Now()
	g.withdraw = func() error {
		if c.take() != nil && time.Since(made) < sweptAge {
			return errGreetingSent
		}
		return nil
	}
	g.hasten = func() { g.await(firstWordWait) }
	return p
}

// firstWordWait is how long Control waits for a server that speaks first, as gRPC's does.
const firstWordWait = 2 * time.Millisecond

// newDirectoryAcceptor returns nil if the dialer has made no claim.
func newDirectoryAcceptor(a anchor, d directory, gs *guests) *pairing {
	c := claim{path: d.claimPath(a.remote)}
	var ok bool
	if c.token, ok = readClaim(c.path); !ok {
		return nil
	}
	p := newSHMAcceptor(a, d, c.token, gs)
	p.offerGreeting(c.token[:], c.take).dropClaim = func() {
		// A dialer that was killed has left these.
		_, _ = c.take(), unix.Unlink(d.socketPath(c.token))
	}
	return p
}

// A claim says that the dialer at an address expects a greeting. It is a symbolic link, whose
// target is a random token. Whoever removes it decides: the acceptor, and a greeting comes at
// once; or the dialer, and none ever will.
type claim struct {
	path  string
	token anchorID
}

func (d directory) claimPath(dialer netip.AddrPort) string {
	return filepath.Join(string(d), plainAddr(dialer).String())
}

func (d directory) claim(dialer netip.AddrPort) (claim, error) {
	if !swept.get(d) {
		swept.put(d, true, sweepEvery)
		go d.sweep()
	}
	c := claim{path: d.claimPath(dialer)}
	rand.Read(c.token[:])
	return c, explainDirectory(os.Symlink(c.token.String(), c.path))
}

func readClaim(path string) (token anchorID, ok bool) {
	target, _ := os.Readlink(path)
	return parseID(target)
}

func parseID(text string) (id anchorID, ok bool) {
	b, err := hex.DecodeString(text)
	return id, copy(id[:], b) == len(b) && len(b) == len(id) && err == nil
}

// take removes the claim, and fails unless it was still there.
func (c claim) take() error {
	if token, _ := readClaim(c.path); token != c.token {
		return errWithdrawn
	}
	err := unix.Unlink(c.path)
	if errors.Is(err, unix.ENOENT) {
		return errWithdrawn
	}
	return explainDirectory(err)
}

func (directory) realm() realm { return realm{directory: true} }

// vouch leaves that to the greeting.
func (directory) vouch(uint32) error { return nil }

func (d directory) socketPath(id anchorID) string { return filepath.Join(string(d), id.String()) }

// fileID is a file's device and inode.
type fileID [16]byte

// pathOf also gets around the limit on the length of a socket's address.
func pathOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func (d directory) call(id anchorID) (*host.UnixConn, spot, error) {
	c, file, identity, err := connectToFile(d.socketPath(id))
	switch {
	case err == nil:
		return c, spot{identity, func() { unix.Close(file) }}, nil
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EACCES), errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.EAGAIN):
		return nil, spot{}, unix.ECONNREFUSED // the dialer has yet to make it, or to set its mode
	}
	return nil, spot{}, explainDirectory(err)
}

// connectToFile also returns a descriptor for the file, which the caller must close.
func connectToFile(path string) (c *host.UnixConn, file int, id fileID, err error) {
	if file, err = unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err != nil {
		return nil, -1, id, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	var st unix.Stat_t
	if err = unix.Fstat(file, &st); err == nil && st.Mode&unix.S_IFMT != unix.S_IFSOCK {
		err = unix.ENOTSOCK
	}
	if err == nil {
		c, err = host.Here.DialUnix(pathOf(file))
	}
	if err != nil {
		unix.Close(file)
		return nil, -1, id, withoutProc(err)
	}
	binary.BigEndian.PutUint64(id[:], uint64(st.Dev)) //nolint:unconvert // it is narrower on MIPS
	binary.BigEndian.PutUint64(id[8:], st.Ino)
	return c, file, id, nil
}

// withoutProc is for the failure of a call on a [pathOf].
func withoutProc(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return errNoProc
	}
	return err
}

func (d directory) listen(id anchorID) (*host.UnixListener, spot, error) {
	parent, err := unix.Open(string(d), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, spot{}, explainDirectory(&fs.PathError{Op: "open", Path: string(d), Err: err})
	}
	defer unix.Close(parent)
	path := d.socketPath(id)
	_ = unix.Unlink(path) // whatever has that name is not ours
	l, err := host.Here.ListenUnix(pathOf(parent) + "/" + id.String())
	if err != nil {
		return nil, spot{}, explainDirectory(withoutProc(err))
	}
	file, identity, err := openOwnSocket(path)
	if err != nil {
		l.Close()
		_ = unix.Unlink(path)
		return nil, spot{}, explainDirectory(err)
	}
	return l, spot{identity, func() { _, _ = unix.Unlink(path), unix.Close(file) }}, nil
}

// openOwnSocket makes sure that the file at path leads to this process, and lets anyone call there.
func openOwnSocket(path string) (file int, id fileID, err error) {
	c, file, id, err := connectToFile(path)
	if err != nil {
		return -1, id, err
	}
	defer c.Close()
	cred, err := c.Peer()
	if err == nil && int(cred.Pid) != os.Getpid() {
		err = errReplaced
	}
	if err == nil {
		err = os.Chmod(pathOf(file), 0o666)
	}
	if err != nil {
		unix.Close(file)
	}
	return file, id, err
}

const sweepEvery = time.Minute

// sweptAge is the age at which anyone may remove a claim.
const sweptAge = 2 * claimLife

var swept cache[directory, bool]

// sweep removes what killed dialers have left, and no acceptor has cleared away.
func (d directory) sweep() {
	entries, _ := os.ReadDir(string(d)) // making our own claim gives the error
	for _, e := range entries {
		_, notClaim := netip.ParseAddrPort(e.Name())
		_, isSocket := parseID(e.Name())
		life := sweptAge
		if isSocket {
			life = 2 * attemptLimit
		} else if notClaim != nil {
			continue
		}
		if info, err := e.Info(); err == nil && time.Since(info.ModTime()) > life {
			_ = unix.Unlink(filepath.Join(string(d), e.Name())) // another process may have been faster
		}
	}
}
