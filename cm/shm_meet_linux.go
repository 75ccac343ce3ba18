package cm

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"hash/fnv"
	"io"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// An anchorID names an anchor to both of its ends. It is no secret, and proves nothing.
type anchorID [16]byte

func (id anchorID) String() string { return hex.EncodeToString(id[:]) }

// localID is that of an anchor within one network namespace.
func localID(dialer, acceptor netip.AddrPort) (id anchorID) {
	h := fnv.New128a()
	h.Write(appendEnd(appendEnd(make([]byte, 0, 36), dialer), acceptor))
	h.Sum(id[:0])
	return id
}

func appendEnd(b []byte, a netip.AddrPort) []byte {
	b, _ = plainAddr(a).AppendBinary(b) // which cannot fail
	return b
}

// A place is where the two ends of an anchor meet for shared memory.
type place interface {
	realm() realm
	listen(anchorID) (*host.UnixListener, spot, error)
	call(anchorID) (*host.UnixConn, spot, error)

	// vouch returns nil if that user may have the anchor's other end, as far as the kernel can tell.
	vouch(user uint32) error
}

// A spot is the file at which two ends meet, if there is one. Its inode stays until leave.
type spot struct {
	file    fileID
	release func()
}

func (s spot) leave() {
	if s.release != nil {
		s.release()
	}
}

// Only so many connections at once hold descriptors to wait, or to knock.
const maxMeetings = 16

var waiting, knocking = make(chan struct{}, maxMeetings), make(chan struct{}, maxMeetings)

// takeTurn counts a meeting, until the caller receives from turns.
func takeTurn(turns chan struct{}) bool {
	select {
	case turns <- struct{}{}:
		return true
	default:
		return false
	}
}

// shmEnd is what the two ends' ways have in common.
type shmEnd struct {
	cfg   *config.Config
	place place
	id    anchorID
}

// A process is an acceptor, as the kernel and its own introduction name it.
type process struct {
	realm realm
	cred  unix.Ucred
	name  [16]byte
}

var processName = sync.OnceValue(func() (name [16]byte) {
	rand.Read(name[:])
	return name
})

// At a meeting each end introduces itself by meetingMagic, a nonce and its process's name.
// The dialer then sends wantTrunk if it has none to that process, and the socket becomes one.
const (
	meetingMagic    = "sdp3"
	introductionLen = len(meetingMagic) + 16 + 16
	wantTrunk       = 't'
)

var errNotTakenUp = errors.New("the peer did not take up the offer of shared memory")

// introduce returns the peer, and a binding for c. That is the same at both ends only if
// nobody stands between them: a relay needs a socket file of its own, which is another
// inode. Inode numbers are used again, so each end holds its own until it has the other's nonce.
//
// The dialer speaks first, so a link to some other program's socket brings that nothing.
func (e shmEnd) introduce(ctx context.Context, c *host.UnixConn, at spot, dialed bool) (peer process, binding []byte, err error) {
	cred, err := c.Peer()
	if err == nil {
		err = cmp.Or(spareDescriptors(c.Raw()), e.place.vouch(cred.Uid))
	}
	if err != nil {
		return peer, nil, err
	}
	defer interrupt(ctx, c)()
	name, nonce := processName(), make([]byte, 16)
	rand.Read(nonce)
	ours, theirs := slices.Concat([]byte(meetingMagic), nonce, name[:]), make([]byte, introductionLen)
	if dialed {
		_, _ = c.Write(ours) // if this fails, so does the read
	}
	if _, err := io.ReadFull(c, theirs); err != nil || string(theirs[:len(meetingMagic)]) != meetingMagic {
		return peer, nil, errNotYet // it has just given up
	}
	peer = process{e.place.realm(), *cred, [16]byte(theirs[introductionLen-16:])}
	if dialed {
		return peer, slices.Concat(at.file[:], ours, theirs), nil
	}
	_, err = c.Write(ours)
	return peer, slices.Concat(at.file[:], theirs, ours), err
}

// interrupt has c's calls end with ctx, until stop.
func interrupt(ctx context.Context, c *host.UnixConn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Unix(1, 0)) })
}

// spareDescriptors returns an error if a socket that has just been made was one of the last.
func spareDescriptors(socket syscall.RawConn) error {
	return host.Control(socket, func(fd int) error {
		if host.DescriptorsScarce(fd) {
			return errFewDescriptors
		}
		return nil
	})
}

// shmDialer is the dialer's way to shared memory.
type shmDialer struct {
	shmEnd
	server *server
}

func newSHMDialer(a anchor, at place, id anchorID, s *server) *pairing {
	return &pairing{anchor: a, transport: config.SHM, dialed: true, server: s, way: &shmDialer{shmEnd{a.cfg, at, id}, s}}
}

func (d *shmDialer) meet(ctx context.Context, cold bool) (m meeting, err error) {
	for _, t := range d.server.knownTrunks() {
		err := d.place.vouch(t.key.process.cred.Uid)
		if errors.Is(err, errRedirected) || errors.Is(err, errNotAccepted) && !cold {
			return m, err
		}
		if err != nil {
			continue
		}
		if m, err := d.request(ctx, t); !errors.Is(err, errNoTrunk) {
			return m, err
		}
	}
	if !cold {
		return m, errNoTrunk
	}
	t, err := d.awaitKnock(ctx)
	if err == nil {
		d.server.add(t)
		m, err = d.request(ctx, t)
	}
	if errors.Is(err, errNoTrunk) {
		return m, errNotYet
	}
	return m, err
}

// request asks the process at the end of t for a link to the anchor's other end.
func (d *shmDialer) request(ctx context.Context, t *trunk) (meeting, error) {
	m, _, err := t.request(ctx, 0, d.cfg, func(h *sdp.Hello) { h.Nonce = d.id })
	switch {
	case errors.Is(err, shm.ErrRetired), errors.Is(err, config.RefusedAddress):
		return m, errNoTrunk
	case errors.Is(err, config.RefusedBacklog):
		return m, errNotYet // it has yet to give its last link back
	}
	m.binding = t.binding
	m.judged = func(err error, _ [][32]byte) {
		if err == nil {
			d.server.proven()
		} else if errors.Is(err, errUnprovenLink) {
			t.Retire()
		}
	}
	return m, shm.Explain(err)
}

// awaitKnock returns a trunk to the first process that knocks and may be the acceptor.
func (d *shmDialer) awaitKnock(ctx context.Context) (*trunk, error) {
	if !takeTurn(waiting) {
		return nil, errOthersWait
	}
	defer func() { <-waiting }()
	l, at, err := d.place.listen(d.id)
	if err != nil {
		return nil, shm.Explain(err)
	}
	defer at.leave()
	defer l.Close()
	if err := spareDescriptors(l.Raw()); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, waitFor)
	defer cancel()
	for why := errNobodyCame; ; {
		c, err := l.Accept(ctx)
		if err != nil {
			return nil, why
		}
		peer, binding, err := d.introduce(ctx, c, at, true)
		if err == nil {
			return trunkOf(ctx, c, peer, binding)
		}
		c.Close()
		if !errors.Is(err, errNotYet) {
			why = err
		}
	}
}

// trunkOf returns our trunk to peer, and makes one of c if there is none. It owns c.
// Later connections will use the trunk, so it is made even if this one ends meanwhile.
func trunkOf(ctx context.Context, c *host.UnixConn, peer process, binding []byte) (*trunk, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), waitFor)
	defer cancel()
	t, err := trunkTo(ctx, trunkKey{process: peer}, func(t *trunk) (err error) {
		if err := chargeTrunk(); err != nil {
			return err
		}
		_, _ = c.Write([]byte{wantTrunk}) // if this fails, so does Connect
		t.Dialer, _, err = shm.Connect(ctx, c, shm.Route{}, 0)
		t.binding, c = binding, nil
		if err != nil {
			refundTrunk()
		} else {
			t.OnEnd(refundTrunk)
		}
		return err
	})
	if c != nil {
		c.Close()
	}
	if errors.Is(err, shm.ErrRetired) {
		return nil, errNoTrunk
	}
	return t, shm.Explain(err)
}

// shmAcceptor is the acceptor's way to shared memory. It only sees to it that the dialer
// has a trunk. The link then arrives at a [linkTaker].
type shmAcceptor struct {
	shmEnd
	guests *guests
}

func newSHMAcceptor(a anchor, at place, id anchorID, gs *guests) *pairing {
	return &pairing{anchor: a, transport: config.SHM, key: &anchorKey{at.realm(), id}, way: &shmAcceptor{shmEnd{a.cfg, at, id}, gs}}
}

func (a *shmAcceptor) meet(ctx context.Context, _ bool) (meeting, error) {
	// A meeting that has begun serves later connections too, so it does not end with this one.
	limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), waitFor)
	defer cancel()
	if err := a.knock(limit); err != nil {
		return meeting{}, err
	}
	_ = sleep(ctx, waitFor)
	return meeting{}, errNotTakenUp
}

func (a *shmAcceptor) knock(ctx context.Context) error {
	if !takeTurn(knocking) {
		return errOthersWait
	}
	defer func() { <-knocking }()
	c, at, err := a.place.call(a.id)
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EAGAIN) {
		return errNotYet
	} else if err != nil {
		return shm.Explain(err)
	}
	peer, binding, err := a.introduce(ctx, c, at, false)
	at.leave()
	want := []byte{0}
	if err == nil {
		stop := interrupt(ctx, c)
		_, _ = c.Read(want) // a dialer that has a trunk just closes
		stop()
	}
	if want[0] != wantTrunk {
		c.Close()
		return err
	}
	g, err := a.guests.admit(c)
	if err != nil {
		return err
	}
	return shm.Explain(g.welcome(ctx, false, func(uint32, shm.Route) (shm.Acceptor, config.Refusal) {
		return linkTaker{peer, binding}, 0
	}))
}

type anchorKey struct {
	realm realm
	id    anchorID
}

// acceptors are the connections that this process has accepted and that may want shared memory.
var acceptors acceptorTable

type acceptorTable struct {
	mu  sync.Mutex
	all map[anchorKey]*pairing
}

func (t *acceptorTable) add(p *pairing) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.all == nil {
		t.all = map[anchorKey]*pairing{}
	}
	t.all[*p.key] = p
}

func (t *acceptorTable) remove(p *pairing) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.all[*p.key] == p {
		delete(t.all, *p.key)
	}
}

func (t *acceptorTable) find(key anchorKey) *pairing {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.all[key]
}

// A linkTaker gives the links of one trunk to the connections that they name.
type linkTaker struct {
	dialer  process
	binding []byte
}

// Open implements shm.Acceptor.
func (t linkTaker) Open(l *shm.Link, hello []byte) config.Refusal {
	theirs, err := sdp.ParseHello(hello)
	if err != nil {
		return config.RefusedMalformed
	}
	p := acceptors.find(anchorKey{t.dialer.realm, theirs.Nonce})
	if p == nil || p.way.(*shmAcceptor).place.vouch(t.dialer.cred.Uid) != nil {
		return config.RefusedAddress
	}
	a, refusal := p.expect()
	if refusal != 0 {
		return refusal
	}
	m := meeting{link: l, ours: sdp.NewHello(l, p.cfg), theirs: theirs, binding: t.binding}
	var buf [sdp.HelloLen]byte
	if l.Accept(m.ours.AppendAck(buf[:0]), 0) != nil {
		p.fail(a, errNotYet)
		return config.RefusedMalformed // nobody is listening
	}
	go p.complete(a, m)
	return 0
}

// Closed implements shm.Acceptor.
func (linkTaker) Closed(uint16) {}
