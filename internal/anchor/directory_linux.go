package anchor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// Processes in different network namespaces share no abstract names, and cannot look
// up each other's sockets. They can share a directory. The dialer waits there, at a
// socket file named after its end of the anchor, and the acceptor knocks.
//
// Others may be able to write the directory, so nothing in it shows that a dialer is
// ours. Its mark is a [hopMark].

var (
	errNotYetShared = &config.Unavailable{
		Cause: "the peer has not yet been seen to share the rendezvous directory; the stream moves if it does",
	}
	errNotInDirectory = &config.Unavailable{
		Cause:  "the peer did not come to the rendezvous directory",
		Remedy: "on one host, mount the same directory at both ends, and keep NAT from changing the client's address",
	}
	errPlainBehindAddress = &config.Unavailable{
		Cause:  "the server has no rendezvous directory",
		Remedy: "if it uses sdpnet on this host, set SDPNET_RENDEZVOUS for it too",
	}
)

// tryDirectory is for a listener that is not in this network namespace.
func (p *Plan) tryDirectory(socket syscall.RawConn) {
	if !errors.Is(p.misses[config.SHM], shm.ErrNotLocal) {
		return
	}
	if p.misses[config.SHM] = p.prepareDirectory(socket); p.start != nil {
		p.transport = config.SHM
	}
}

// prepareDirectory marks the socket, unless the server is far away or known to be plain.
func (p *Plan) prepareDirectory(socket syscall.RawConn) error {
	to := p.remote.Addr()
	if route, _ := host.NamespaceOf(socket).RouteTo(to); !route.OnLink && !to.IsPrivate() {
		return shm.ErrNotLocal
	}
	way := directoryWay{p.cfg, neighbor{p.cfg.Rendezvous, p.remote}}
	switch {
	case host.Steered(socket):
		return config.ErrSteered
	case time.Now().Before(way.peer.recall().plainUntil):
		return errPlainBehindAddress
	}
	err := p.mark(socket, markDirectory)
	if err == nil {
		p.start = func(a stream.Anchor) (*stream.Stream, error) {
			return way.start(a, true, &directoryDialer{way, host.AddrPort(a.LocalAddr())}), nil
		}
	}
	return err
}

// acceptedDirectory returns the stream of a connection that bears the mark, or nil.
func (a *Announcer) acceptedDirectory(c stream.Anchor, remote netip.AddrPort) *stream.Stream {
	if a.cfg.Rendezvous == "" || !a.cfg.Allowed.Has(config.SHM) {
		return nil
	}
	way := directoryWay{a.cfg, neighbor{a.cfg.Rendezvous, netip.AddrPortFrom(remote.Addr(), 0)}}
	return way.start(c, false, &directoryAcceptor{way, remote})
}

// directoryWay is what the two ends' ways have in common.
type directoryWay struct {
	cfg  *config.Config
	peer neighbor
}

func (directoryWay) Transport() config.Transport { return config.SHM }

func (w directoryWay) start(a stream.Anchor, dialed bool, way Way) *stream.Stream {
	cfg := Config{Settings: w.cfg, Way: way, Dialed: dialed, Greeted: true}
	if !w.peer.recall().shares {
		cfg.Doubt = errNotYetShared
	}
	return newStream(a, cfg)
}

// directoryDialer is the dialer's way through the directory. It waits.
type directoryDialer struct {
	directoryWay
	local netip.AddrPort
}

func (d *directoryDialer) Meet(ctx context.Context) (m Meeting, err error) {
	socket, err := createSocketFile(d.cfg.Rendezvous, d.local)
	if err != nil {
		return m, explainDirectory(err)
	}
	fd, err := socket.acceptOne(ctx)
	if errors.Is(err, ErrNobodyCame) {
		return m, fmt.Errorf("%w: %w", errNotInDirectory, err)
	} else if err != nil {
		return m, explainDirectory(err)
	}
	// The accepted socket holds the file's inode.
	ctx, cancel := context.WithTimeout(ctx, waitFor)
	defer cancel()
	file, release := adopt(ctx, fd)
	defer release()
	cred, err := peerProcess(file)
	if err != nil {
		return m, err
	}
	binding, err := agreeOnBinding(file, socket.id, true)
	if err != nil {
		return m, err
	}
	m, err = offerLink(ctx, file, cred.Uid, binding, d.cfg)
	m.Proven = d.peer.noteShares
	return m, err
}

// PeerIsPlain is called by the stream.
func (d *directoryDialer) PeerIsPlain() { d.peer.notePlain() }

// directoryAcceptor is the acceptor's way through the directory. It knocks.
type directoryAcceptor struct {
	directoryWay
	remote netip.AddrPort
}

func (a *directoryAcceptor) Meet(ctx context.Context) (m Meeting, err error) {
	fd, opened, err := connectToSocketFile(a.cfg.Rendezvous, a.remote)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EAGAIN) {
		return m, fmt.Errorf("%w: %w", errNotInDirectory, ErrNotYet)
	} else if err != nil {
		return m, explainDirectory(err)
	}
	ctx, cancel := context.WithTimeout(ctx, waitFor)
	defer cancel()
	file, release := adopt(ctx, fd)
	defer release()
	binding, err := agreeOnBinding(file, opened.id, false)
	if opened.close(); err != nil {
		return m, ErrNotYet // it has just stopped waiting
	}
	cred, err := peerProcess(file)
	if err != nil {
		return m, err
	}
	m, err = openOffered(ctx, file, cred, binding, a.cfg)
	m.Proven = a.peer.noteShares
	return m, err
}

func explainDirectory(err error) error {
	if _, explained := errors.AsType[*config.Unavailable](err); explained {
		return err
	}
	why := &config.Unavailable{Cause: "the rendezvous directory cannot be used", Err: err}
	if errors.Is(err, unix.EACCES) {
		why.Remedy = "give it mode 777"
	}
	return why
}

const directoryMagic = "sdpd"

// agreeOnBinding returns a name for a connection to a socket file. It is the same at
// both ends only if nobody stands between them: a relay needs a socket file of its
// own, which is another inode. Inode numbers are used again, so the name also has a
// nonce from each end, and each holds its inode until it has the other's nonce.
//
// The dialer speaks first, so a link to some other program's socket brings that nothing.
func agreeOnBinding(file *os.File, id fileID, dialed bool) ([]byte, error) {
	const messageLen = len(directoryMagic) + 16
	ours, theirs := make([]byte, messageLen), make([]byte, messageLen)
	rand.Read(ours[copy(ours, directoryMagic):])
	if dialed {
		if _, err := file.Write(ours); err != nil {
			return nil, errNotTakenUp
		}
	}
	if _, err := io.ReadFull(file, theirs); err != nil || string(theirs[:len(directoryMagic)]) != directoryMagic {
		return nil, errNotTakenUp
	}
	if dialed {
		return slices.Concat(id[:], ours, theirs), nil
	}
	_, err := file.Write(ours)
	return slices.Concat(id[:], theirs, ours), err
}

// neighbor is a server's address, or a client's without its port, as seen by those
// who use one directory.
type neighbor struct {
	directory string
	addr      netip.AddrPort
}

// experience is what earlier connections have shown of a neighbor.
type experience struct {
	shares     bool
	plainUntil time.Time
}

const (
	plainFor     = time.Minute
	maxNeighbors = 4096
)

var neighbors struct {
	sync.Mutex
	known map[neighbor]experience
}

func (n neighbor) recall() experience {
	neighbors.Lock()
	defer neighbors.Unlock()
	return neighbors.known[n]
}

func (n neighbor) note(e experience) {
	neighbors.Lock()
	defer neighbors.Unlock()
	if neighbors.known == nil || len(neighbors.known) >= maxNeighbors {
		neighbors.known = map[neighbor]experience{}
	}
	neighbors.known[n] = e
}

func (n neighbor) noteShares() { n.note(experience{shares: true}) }

// notePlain gives one that has shared another chance, as a service has many backends.
func (n neighbor) notePlain() {
	var e experience
	if !n.recall().shares {
		e.plainUntil = time.Now().Add(plainFor)
	}
	n.note(e)
}
