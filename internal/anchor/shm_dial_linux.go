package anchor

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// shmDialer is the dialer's way to shared memory. It knocks.
type shmDialer struct {
	shmEnds
	anchor syscall.RawConn
}

func (d *shmDialer) Meet(ctx context.Context) (m Meeting, err error) {
	var cookie uint64
	err = host.Control(d.anchor, func(fd int) (err error) {
		cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
		return err
	})
	if err != nil {
		return m, err
	}
	fd, err := d.ns.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return m, explainSHM(err)
	}
	switch {
	case host.DescriptorsScarce(fd):
		err = errFewDescriptors
	case unix.Connect(fd, &unix.SockaddrUnix{Name: anchorName(cookie)}) != nil:
		err = ErrNotYet
	}
	if err != nil {
		unix.Close(fd)
		return m, err
	}
	file, release := adopt(ctx, fd)
	defer release()
	peer, err := d.peer()
	if err != nil {
		return m, err
	}
	if peer.Inode == 0 {
		return m, ErrNotYet // nobody has accepted, so whoever waits there has no right to
	}
	cred, err := credentials(file, peer)
	if err != nil {
		return m, err
	}
	return openOffered(ctx, file, cred, nil, d.cfg)
}

// openOffered reads an acceptor's offer, and opens a link with its ticket. If file
// becomes a trunk, all of that trunk's links have the binding, which is nil if the
// kernel has vouched for the acceptor.
func openOffered(ctx context.Context, file *os.File, acceptor *unix.Ucred, binding []byte, cfg *config.Config) (m Meeting, err error) {
	var offer [offerLen]byte
	if _, err := io.ReadFull(file, offer[:]); err != nil {
		return m, ErrNotYet // it has just stopped waiting
	}
	if string(offer[:len(offerMagic)]) != offerMagic {
		return m, config.RefusedVersion
	}
	rest := offer[len(offerMagic):]
	t, err := trunkTo(ctx, process{*acceptor, [16]byte(rest), binding == nil}, file, binding)
	if err == nil {
		m, err = open(ctx, t.dialer, [16]byte(rest[16:]), cfg)
		m.Binding = t.binding
	}
	if errors.Is(err, shm.ErrRetired) || errors.Is(err, config.RefusedAddress) {
		return m, ErrNotYet
	}
	return m, shm.Explain(err)
}

func open(ctx context.Context, trunk *shm.Dialer, ticket [16]byte, cfg *config.Config) (m Meeting, err error) {
	l, err := trunk.Open()
	if err != nil {
		return m, err
	}
	m.Link, m.Ours = l, sdp.NewHello(l, cfg)
	m.Ours.Nonce = ticket
	ack, _, err := l.Request(ctx, m.Ours.AppendRequest(nil), 0)
	if err != nil {
		return m, err
	}
	if m.Theirs, err = sdp.ParseHelloAck(ack); err != nil {
		l.Close(link.Abandon)
	}
	return m, err
}

// process is an acceptor, as the kernel and its own offer name it.
type process struct {
	cred    unix.Ucred
	name    [16]byte
	vouched bool
}

type trunk struct {
	ready   chan struct{} // closed once dialer is set, or cannot be
	dialer  *shm.Dialer
	binding []byte
}

var trunks = struct {
	sync.Mutex
	to map[process]*trunk
}{to: map[process]*trunk{}}

// trunkTo returns our trunk to p, and makes one of file if there is none.
func trunkTo(ctx context.Context, p process, file *os.File, binding []byte) (*trunk, error) {
	for {
		trunks.Lock()
		t := trunks.to[p]
		if t == nil {
			t = &trunk{ready: make(chan struct{}), binding: binding}
			trunks.to[p] = t
			trunks.Unlock()
			return t, t.connect(ctx, p, file)
		}
		trunks.Unlock()
		select {
		case <-t.ready:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if t.dialer != nil && !t.dialer.Retired() {
			return t, nil
		}
		t.forget(p)
	}
}

func (t *trunk) connect(ctx context.Context, p process, file *os.File) error {
	defer close(t.ready)
	if err := reserveTrunk(); err != nil {
		t.forget(p)
		return err
	}
	end := func() {
		t.forget(p)
		releaseTrunk()
	}
	fd, err := host.Duplicate(file)
	if err == nil {
		_, _ = file.Write([]byte{wantTrunk}) // if this fails, so does Connect
		file.Close()
		t.dialer, _, err = shm.Connect(ctx, fd, shm.Route{}, 0)
	}
	if err != nil {
		end()
		return err
	}
	t.dialer.OnEnd(end)
	return nil
}

func (t *trunk) forget(p process) {
	trunks.Lock()
	defer trunks.Unlock()
	if trunks.to[p] == t {
		delete(trunks.to, p)
	}
}
