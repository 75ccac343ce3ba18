package shm

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/poller"
)

// Acceptor decides on the connections of one trunk. Its methods may run
// concurrently.
type Acceptor interface {
	// Open is offered a connection. It calls l.Accept or returns a refusal. hello
	// is in memory that the peer can write. Each call has a goroutine of its own, and
	// may block.
	Open(l *Link, hello []byte) config.Refusal
	// Closed says that the link that was accepted with this port has closed. It
	// must not block.
	Closed(port uint16)
}

// Listener is the end of a trunk that accepts connections.
type Listener struct {
	trunk
	acceptor Acceptor
	user     uint32 // the dialer's
}

// Welcome makes a trunk of c, which is connected to a dialer who is user, and
// owns c from then on. admit judges the addresses that the dialer
// claims. sharedPort says that other sockets may listen on the same port.
func Welcome(ctx context.Context, c *host.UnixConn, user uint32, sharedPort bool, admit func(Route) (Acceptor, config.Refusal)) (t *Listener, err error) {
	sock := newSocket(c)
	fd := sock.fd
	refuse := func(r config.Refusal) (*Listener, error) {
		Refuse(c, r)
		return nil, r
	}
	if !quota.take(user) {
		return refuse(config.RefusedLimit)
	}
	defer func() {
		if err != nil {
			quota.give(user, 1)
			sock.file.Close()
		}
	}()

	var greeting [greetingLen]byte
	stray, err := sock.receiveWithin(ctx, greeting[:], 0)
	if err != nil {
		return nil, err
	}
	if stray >= 0 {
		host.Discard(stray)
		return refuse(config.RefusedMalformed)
	}
	route, agreed, refusal := parseGreeting(&greeting, uint8(poller.Count()))
	var acceptor Acceptor
	if refusal == 0 {
		acceptor, refusal = admit(route)
	}
	if refusal != 0 {
		return refuse(refusal)
	}
	// After the welcome there is no way to say why the first segment was not mapped.
	if !admitSegment() {
		return refuse(errNoMemory)
	}
	releaseSegment()

	bells, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return refuse(errNoMemory)
	}
	direct := newSocket(host.NewUnixConn(bells[0]))
	err = send(fd, appendWelcome(nil, agreed, sharedPort), bells[1])
	unix.Close(bells[1])
	var seg *segment
	if err == nil {
		seg, err = receiveFirstSegment(ctx, sock)
	}
	if err != nil {
		direct.file.Close()
		return nil, err
	}
	t = &Listener{acceptor: acceptor, user: user}
	t.init(t, listener, agreed, sock, direct, seg)
	go t.run()
	return t, nil
}

// Refuse turns a dialer away, and closes c.
func Refuse(c *host.UnixConn, why config.Refusal) {
	_ = c.Raw().Control(func(fd uintptr) { _ = send(int(fd), appendRefusal(nil, why), -1) }) // a courtesy
	c.Close()
}

func receiveFirstSegment(ctx context.Context, sock *socket) (*segment, error) {
	var token [1]byte
	fd, err := sock.receiveWithin(ctx, token[:], 0)
	if err != nil {
		return nil, err
	}
	if fd < 0 {
		return nil, fmt.Errorf("the dialer sent no segment: %w", unix.EPROTO)
	}
	if err := checkSegment(fd); err != nil {
		host.Discard(fd)
		return nil, err
	}
	defer unix.Close(fd)
	return mapSegment(fd)
}

// Retire makes the trunk take no more dials, and end with its last connection.
func (t *Listener) Retire() { t.refuseDials(errClosed) }

// segmentsSent is how many segments the dialer says that it has sent.
func (t *Listener) segmentsSent() int { return int(t.ours.announcement.Load()) }

func (t *Listener) checkAnnouncement() bool { return t.segmentsSent() != len(*t.blocks.Load()) }

func (t *Listener) linkClosed(l *Link) { t.acceptor.Closed(l.port) }

func (*Listener) emptied() {}

func (*Listener) sweep() {}

func (t *Listener) released(n int) { quota.give(t.user, n) }

// takeDescriptor adds the dialer's next segment.
func (t *Listener) takeDescriptor(fd int) error {
	if fd < 0 {
		t.refuseDials(errNoMemory)
		return nil
	}
	if err := checkSegment(fd); err != nil {
		host.Discard(fd)
		return err
	}
	defer unix.Close(fd)
	switch {
	case t.retired.Load():
	case len(*t.blocks.Load()) == maxSegments || !quota.take(t.user):
		t.refuseDials(config.RefusedLimit)
	default:
		seg, err := mapSegment(fd)
		if err != nil {
			quota.give(t.user, 1)
			t.refuseDials(errNoMemory)
			break
		}
		t.addBlock(seg)
	}
	return nil
}

// refuseDials tells the dialer to open no more connections on this trunk.
func (t *Listener) refuseDials(why config.Refusal) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.retired.Swap(true) || t.freed {
		return
	}
	t.theirs.announcement.Store(uint32(why))
	t.sock.ring()
	t.tidy()
}

// unclaimed has a goroutine answer the dial that may be waiting in s. A slot has
// one such goroutine at a time.
func (t *Listener) unclaimed(s *slot) {
	if s.opening().step() != stepOpening || s.unanswered.Add(1) > 1 {
		return
	}
	t.hold()
	go func() {
		defer t.dropHold()
		for seen := uint32(1); seen > 0; seen = s.unanswered.Add(-seen) {
			for !t.answer(s) {
			}
		}
	}()
}

func (s *slot) opening() phase { return phase(s.control().status[listener].phase.Load()) }

// answer reports false if the dialer gave up meanwhile. It may have dialed again, and
// that signal may have gone to the link that was never accepted.
func (t *Listener) answer(s *slot) bool {
	opening := s.opening()
	if opening.step() != stepOpening || s.link.Load() != nil {
		return true
	}
	l := newLink(&t.trunk, s, opening.generation())
	var refusal config.Refusal
	switch {
	case t.retired.Load():
		refusal = errClosed
	case !admitLink():
		refusal = errNoMemory
	default:
		t.hold()
		if refusal = t.acceptor.Open(l, l.first()); refusal == 0 {
			return true
		}
		releaseLink()
		t.dropHold()
	}
	return l.conclude(makePhase(opening.generation(), 0, uint8(refusal), stepRefused))
}

// ErrAbandoned says that the dialer gave up before it was accepted.
var ErrAbandoned = errors.New("the dialer gave up")

// Accept answers the dialer with ack and its source port. If it fails, the
// Acceptor must return a refusal.
func (l *Link) Accept(ack []byte, port uint16) error {
	// If the dialer has moved on, it ignores this cell by its generation.
	l.putFirst(ack)
	l.released.Store(1)
	l.port = port
	l.slot.link.Store(l)
	if !l.conclude(makePhase(uint32(l.stamp>>32), port, 0, stepAccepted)) {
		l.slot.link.Store(nil)
		return ErrAbandoned
	}
	l.inheritRing()
	return nil
}

// conclude ends the opening, unless the dialer has done so first.
func (l *Link) conclude(p phase) bool {
	if !l.ours.phase.CompareAndSwap(uint64(makePhase(p.generation(), 0, 0, stepOpening)), uint64(p)) {
		return false
	}
	if l.theirs.armed.Load()&armMessage != 0 {
		l.wakePeer(armMessage)
	}
	return true
}
