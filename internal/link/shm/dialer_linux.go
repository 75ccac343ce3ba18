package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/poller"
)

// ErrRetired says that a trunk takes no more dials. Another one may.
var ErrRetired = fmt.Errorf("the listener has gone: %w", unix.ECONNREFUSED)

// Dialer is the end of a trunk that opens connections, and supplies the segments.
type Dialer struct {
	trunk

	growing sync.Mutex // held while a segment is added, and taken before trunk.mu

	// Under trunk.mu.
	pool       slotPool
	emptyTimer *time.Timer
	linger     time.Duration
}

// emptyLinger is how long a dialer keeps a trunk that has no connections, unless it is
// told otherwise. It is short, so that a program that has closed everything soon has no
// goroutine of ours.
const emptyLinger = 100 * time.Millisecond

// Connect makes a trunk of c, which is connected to a listener, and owns c from
// then on. It waits for at most patience, if that is not zero.
// sharedPort reports that other sockets may listen on the same port.
func Connect(ctx context.Context, c *host.UnixConn, r Route, patience time.Duration) (t *Dialer, sharedPort bool, err error) {
	sock := newSocket(c)
	defer func() {
		if err != nil {
			sock.file.Close()
		}
		if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET) {
			err = fmt.Errorf("%w (%w)", ErrRetired, err) // it closed, or died, during the handshake
		}
	}()
	// A listener that refuses may close without reading, so read even if this fails.
	lanes := uint8(poller.Count())
	sendErr := send(sock.fd, appendGreeting(nil, r, lanes), -1)
	var welcome [welcomeLen]byte
	bellFD, err := sock.receiveWithin(ctx, welcome[:], patience)
	if err != nil {
		return nil, false, errors.Join(err, sendErr)
	}
	agreed, sharedPort, err := parseWelcome(&welcome, lanes)
	if err == nil && (!isUnixStream(bellFD) || unix.SetNonblock(bellFD, true) != nil) {
		err = fmt.Errorf("the listener sent no doorbell: %w", unix.EPROTO)
	}
	var seg *segment
	if err == nil {
		seg, err = offerSegment(sock.fd, func(first *segment) { first.header.sides[listener].announcement.Store(1) })
		if errors.Is(err, unix.EPIPE) {
			err = ErrRetired
		}
	}
	if err != nil {
		if bellFD >= 0 {
			host.Discard(bellFD)
		}
		return nil, false, err
	}
	t = &Dialer{linger: emptyLinger}
	t.init(t, dialer, agreed, sock, newSocket(host.NewUnixConn(bellFD)), seg)
	t.mu.Lock()
	t.pool.add((*t.blocks.Load())[0])
	t.tidy()
	t.mu.Unlock()
	go t.run()
	return t, sharedPort, nil
}

func limit(patience time.Duration) time.Duration {
	if patience == 0 {
		return handshakeLimit
	}
	return patience
}

func (s *socket) receiveWithin(ctx context.Context, p []byte, patience time.Duration) (int, error) {
	if err := s.file.SetReadDeadline(time.Now().Add(limit(patience))); err != nil {
		return -1, err
	}
	stop := context.AfterFunc(ctx, func() { _ = s.file.SetReadDeadline(time.Unix(1, 0)) })
	fd, err := s.receiveFull(p)
	if !stop() {
		if fd >= 0 {
			host.Discard(fd)
		}
		return -1, ctx.Err()
	}
	if os.IsTimeout(err) {
		return -1, unix.ETIMEDOUT
	}
	_ = s.file.SetReadDeadline(time.Time{})
	return fd, err
}

// offerSegment makes a segment and sends it, once announce has counted it.
func offerSegment(sock int, announce func(*segment)) (*segment, error) {
	seg, fd, err := newSegment()
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	announce(seg)
	if err := send(sock, []byte{tokenSegment}, fd); err != nil {
		seg.unmap()
		return nil, err
	}
	return seg, nil
}

// Open takes a slot for a new connection. Request must follow.
func (t *Dialer) Open() (*Link, error) {
	t.mu.Lock()
	if t.retired.Load() || t.refusal() != 0 {
		t.retired.Store(true)
		t.tidy()
		t.mu.Unlock()
		return nil, ErrRetired
	}
	t.holds++
	s := t.pool.take()
	t.mu.Unlock()

	var err error
	if s == nil {
		s, err = t.grow()
	}
	if err == nil && !admitLink() {
		t.putUnaccepted(s)
		err = errNearLimit
	}
	if err != nil {
		t.dropHold()
		return nil, err
	}
	s.generation = max(s.generation+1, 1)
	l := newLink(&t.trunk, s, s.generation)
	s.link.Store(l)
	return l, nil
}

// SetLinger says how long the trunk outlasts its last connection.
func (t *Dialer) SetLinger(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.linger = d
}

// Retire makes the trunk take no more dials, and end with its last connection.
func (t *Dialer) Retire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.retired.Store(true)
	t.tidy()
}

// refusal is why the listener takes no more dials on this trunk, or zero. The word
// is in the mapping, so the caller must know that the trunk is not freed.
func (t *Dialer) refusal() uint32 { return t.ours.announcement.Load() }

func (t *Dialer) checkAnnouncement() bool {
	if t.refusal() != 0 && !t.retired.Load() {
		t.Retire()
		t.notifyAll() // for the dials that are waiting
	}
	return false
}

func (*Dialer) takeDescriptor(fd int) error {
	if fd >= 0 {
		host.Discard(fd)
	}
	return fmt.Errorf("the listener sent a descriptor: %w", unix.EPROTO)
}

func (t *Dialer) emptied() {
	if t.emptyTimer == nil {
		t.emptyTimer = time.AfterFunc(t.linger, t.retireIfEmpty)
	} else {
		t.emptyTimer.Reset(t.linger)
	}
}

func (t *Dialer) retireIfEmpty() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.holds == 0 {
		t.retired.Store(true)
		t.tidy()
	}
}

func (*Dialer) released(int) {}

// putFirst publishes message 0.
func (l *Link) putFirst(m []byte) {
	c := &l.out[0]
	c.where = uint64(copy(c.inline[:], m))
	c.stamp.Store(l.stamp)
}

// first returns message 0, which the slot's phase says has been published.
func (l *Link) first() []byte {
	_, n := l.in[0].loadWhere()
	return l.in[0].inline[:min(n, inlineSize)]
}

// Request sends hello and waits for the listener's answer, which is lent until
// the first Commit, and for the source port that it has chosen. On failure the
// link is gone, and the listener has not seen a connection.
func (l *Link) Request(ctx context.Context, hello []byte, patience time.Duration) (ack []byte, port uint16, err error) {
	t, ctl := l.trunk.role.(*Dialer), l.slot.control()
	opening := makePhase(uint32(l.stamp>>32), 0, 0, stepOpening)
	*ctl = control{}
	l.putFirst(hello)
	l.released.Store(1)
	l.theirs.phase.Store(uint64(opening))
	t.signal(l.slot)

	err = l.awaitAnswer(ctx, opening, patience)
	if err == nil || !l.theirs.phase.CompareAndSwap(uint64(opening), stepIdle) {
		p := phase(l.theirs.phase.Load())
		if p.step() == stepAccepted {
			l.awaited.Store(0)
			l.inheritRing()
			return l.first(), p.port(), nil
		}
		if err = config.Refusal(p.refusal()); p.refusal() == uint8(errClosed) {
			t.Retire()
			err = ErrRetired
		}
	}
	l.slot.link.Store(nil)
	t.putUnaccepted(l.slot)
	releaseLink()
	t.dropHold()
	return nil, 0, err
}

func (l *Link) awaitAnswer(ctx context.Context, opening phase, patience time.Duration) error {
	t := l.trunk.role.(*Dialer)
	answered := func() bool { return l.theirs.phase.Load() != uint64(opening) }
	if l.spinner.Begin() && l.spinner.Spin(answered) {
		return nil
	}
	ch := make(chan struct{}, 1)
	l.opening.Store(&ch)
	timer := time.NewTimer(limit(patience))
	defer timer.Stop()
	for {
		l.awaited.Store(awaitedEvent | awaitedDial)
		l.ours.armed.Or(armMessage)
		switch {
		case answered():
			return nil
		case t.refusal() == uint32(errNoMemory):
			t.Retire()
			return errNoMemory // it could not even accept another trunk
		case t.dead.Load() || t.refusal() != 0:
			t.Retire()
			return ErrRetired
		}
		l.entry.Expect()
		select {
		case <-ch:
		case <-timer.C:
			return unix.ETIMEDOUT
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
