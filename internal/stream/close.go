package stream

import (
	"net"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
)

const (
	// ackWait is how long Close waits for the peer's process to acknowledge the last
	// bytes on a remote link. After that they are given to the anchor.
	ackWait = 250 * time.Millisecond

	// Close waits closeWait for the anchor to take them. The stream then goes on
	// trying in the background, until orphanWait.
	closeWait  = 2 * time.Second
	orphanWait = 60 * time.Second
)

// CloseRead is *net.TCPConn's.
func (s *Stream) CloseRead() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return net.ErrClosed
	}
	if s.readShut = true; s.leg != nil {
		_ = s.leg.conn.CloseRead() // the anchor has the say on errors
	}
	return bare(s.anchor.CloseRead())
}

// CloseWrite is *net.TCPConn's.
func (s *Stream) CloseWrite() error {
	s.mu.Lock()
	if s.closed.Load() {
		s.mu.Unlock()
		return net.ErrClosed
	}
	first := !s.writeShut
	s.shutWrite()
	s.mu.Unlock()

	s.turn.Lock()
	defer s.turn.Unlock()
	o := &s.out
	if first && o.finSent {
		return nil // tend was quicker, and a second shutdown fails once the peer has answered
	}
	if l := o.link; l != nil && l.remote {
		l.carrier.AskForAck()
		o.probing = true
		l.probe(true)
		s.tend()
		return nil
	}
	if len(o.owed) > 0 {
		return nil // tend sends the FIN behind them
	}
	o.finSent = true
	return bare(s.anchor.CloseWrite())
}

// shutWrite ends our direction on the link, and wakes a Write. The caller holds mu.
func (s *Stream) shutWrite() {
	s.writeShut = true
	s.out.shut.Store(true)
	s.suspend(&s.writing, s.anchor.SetWriteDeadline)
	switch l := s.leg; {
	case l == nil:
	case l.remote && l.moved:
		_ = l.conn.CloseWrite() // fails only if the link has ended
	default:
		s.endDirection(l)
	}
}

// Close is net.Conn's.
func (s *Stream) Close() error {
	s.config.Pairing.Stop()
	s.mu.Lock()
	if s.closed.Swap(true) {
		s.mu.Unlock()
		return net.ErrClosed
	}
	l := s.leg
	s.stopped = true
	if s.detached.Load() || l == nil && s.history.links == 0 && s.in.held.Load() == 0 {
		s.mu.Unlock()
		return bare(s.anchor.Close())
	}
	s.out.shut.Store(true)
	s.shortcut.Store(nil)
	s.suspend(&s.reading, s.anchor.SetReadDeadline)
	s.suspend(&s.writing, s.anchor.SetWriteDeadline)
	if l != nil {
		l.watch.stop(s.raw)
		_ = l.conn.SetDeadline(longAgo)
	}
	s.mu.Unlock()

	if (l == nil || !l.remote) && !s.linger.set.Load() {
		s.finishClose(l, func() {})
		return nil
	}
	delivered := make(chan struct{}, 1)
	go s.finishClose(l, func() {
		select {
		case delivered <- struct{}{}:
		default:
		}
	})
	limit := time.NewTimer(closeWait)
	defer limit.Stop()
	select {
	case <-delivered:
	case <-limit.C:
	}
	return nil
}

// finishClose calls delivered once the process may exit without losing a byte.
func (s *Stream) finishClose(l *leg, delivered func()) {
	if l != nil && l.remote {
		// This also ends a zero-copy transfer that the peer does not let go of.
		cut := time.AfterFunc(ackWait, func() { l.carrier.Cut(errSlowToClose) })
		defer cut.Stop()
	}
	reset := s.hasUnread(l) || s.failure.broken.Load()
	s.turn.Lock()
	defer s.turn.Unlock()
	if reset = reset || s.ownLinger() == 0; reset {
		if l != nil {
			l.conn.Abort()
		}
		_ = s.anchor.SetLinger(0)
	} else {
		s.deliver(l, delivered)
	}
	s.out.link, s.out.owed = nil, nil
	if s.out.stopKeeping(); s.out.timer != nil {
		s.out.timer.Stop()
	}
	if l != nil && !l.remote {
		_ = l.conn.Close() // it has been aborted, or cannot fail
	}
	s.anchor.Close()
	if delivered(); l != nil && l.remote {
		_ = l.conn.Close()
	}
}

func (s *Stream) ownLinger() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.linger.set.Load() {
		return s.linger.own
	}
	return host.Linger(s.raw)
}

// hasUnread reports whether bytes of the stream have arrived and not been read.
// It first takes out of the anchor what is not the stream's, since the kernel
// would reset the peer for that too.
func (s *Stream) hasUnread(l *leg) bool {
	s.rmu.Lock()
	defer s.rmu.Unlock()
	in := &s.in
	_, _ = s.read(nil, false)
	switch {
	case len(in.ready) > 0:
		return true
	case in.ended:
		discardInput(s.raw)
		return false
	case in.resuming != nil:
		return false
	}
	s.mu.Lock()
	onLink := l != nil && !l.inDone && l.carrier.State().Unread
	s.mu.Unlock()
	return onLink || in.link == nil && (len(in.ahead) > 0 || waiting(s.raw) > 0)
}

// deliver sees to it that the peer will get what was written. The caller holds turn.
func (s *Stream) deliver(l *leg, delivered func()) {
	o := &s.out
	if l != nil && l.remote {
		l.carrier.SendNote(link.Note{Kind: noteClosed}) // without it, the peer's next Write fails a little early
		_ = l.conn.CloseWrite()
		if o.link == l {
			l.carrier.AskForAck()
		}
		for s.tend(); o.link == l; s.tend() {
			<-l.changed
		}
		if st := l.carrier.State(); st.Unread && !st.Gone && st.Settled && l.moved && unsent(s.raw) == 0 {
			_ = s.anchor.SetLinger(0) // they crossed our close
			return
		}
	}
	s.mu.Lock()
	resumed := l != nil && l.remote && l.used() && l.cause != nil
	s.mu.Unlock()
	if !resumed && len(o.owed) == 0 {
		return
	}
	// The peer may be resuming too. Its bytes would draw a reset from a closed
	// socket, which would drop ours, so the socket stays open until those have left.
	start := time.Now()
	for pause := firstKnock; time.Since(start) < orphanWait; pause = min(2*pause, lastTick) {
		discardInput(s.raw)
		if s.tend(); len(o.owed) == 0 {
			if !o.finSent {
				o.finSent = true
				_ = s.anchor.CloseWrite()
			}
			if unsent(s.raw) == 0 || hasError(s.raw) {
				return
			}
			if time.Since(start) >= ackWait {
				delivered()
			}
		}
		time.Sleep(pause)
	}
}
