package sdpnet

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/inspect"
	"github.com/sdpnet/sdpnet/internal/setup"
)

const defaultBacklog = 4096

// merger makes one queue of a listener's kernel socket and its fast paths.
type merger struct {
	*settings
	config  ListenConfig
	network string
	addr    net.Addr
	record  inspect.ListenerRecord

	plain       Listener
	claim       func(*net.UnixConn) bool // set on a Unix socket
	plainMisses atomic.Pointer[misses]
	plainDone   chan struct{}

	mu          sync.Mutex
	arrived     sync.Cond // for Accept
	wanted      sync.Cond // for acceptPlain, and after it for close
	closing     bool      // nothing more is taken in
	closed      bool      // nothing more is handed out
	plainsTurn  bool      // a fast connection was accepted since the kernel was last asked
	queue       []accepted
	head        int
	reserved    int // places of fast connections, in the queue or on their way
	plainQueued int
	waiting     int // Accept calls
	proofs      map[netip.AddrPort]*proof

	deadline time.Time
	expired  bool
	timer    *time.Timer

	serving transportSet
	fast    []io.Closer
	retry   *time.Timer
	startMu sync.Mutex // held while fast paths start, and before mu
}

// accepted is a connection, or the kernel socket's error.
type accepted struct {
	fast  cm.Conn
	plain net.Conn
	err   error
}

func newMerger(lc *ListenConfig, s *settings, network string, addr net.Addr) *merger {
	m := &merger{settings: s, config: *lc, network: network, addr: addr, plainDone: make(chan struct{})}
	m.config.Backlog = cmp.Or(max(lc.Backlog, 0), defaultBacklog)
	m.arrived.L, m.wanted.L = &m.mu, &m.mu
	return m
}

func (m *merger) start() net.Listener {
	m.record.Describe = m.describe
	m.record.Add()
	go m.acceptPlain()
	m.Log.Debug("sdpnet: listening", "network", m.network, "address", m.addr, "transports", m.describe().Transports)
	return newListener(m)
}

func (m *merger) describe() inspect.Listener {
	m.mu.Lock()
	defer m.mu.Unlock()
	d := inspect.Listener{Addr: m.addr.String(), Queued: m.queued()}
	for _, t := range fastOrder {
		if m.serving.has(t) {
			d.Transports = append(d.Transports, t.String())
		}
	}
	if m.Fallback {
		d.Transports = append(d.Transports, m.addr.Network())
	}
	return d
}

func (m *merger) queued() int { return len(m.queue) - m.head }

func (m *merger) push(a accepted) {
	if m.head > len(m.queue)/2 {
		n := copy(m.queue, m.queue[m.head:])
		clear(m.queue[n:])
		m.queue, m.head = m.queue[:n], 0
	}
	m.queue = append(m.queue, a)
	m.arrived.Signal()
}

func (m *merger) accept() (net.Conn, error) {
	a := m.next()
	c := a.plain
	switch {
	case a.err != nil:
		return nil, a.err
	case c != nil:
		remember(c, m.plainMisses.Load())
	case m.claim != nil:
		c = (&connState{network: m.network, local: m.addr, remote: unnamed()}).wrap(a.fast)
	default:
		if m.addr.(*net.TCPAddr).AddrPort().Addr() == netip.IPv6Unspecified() {
			a.fast.Local, a.fast.Remote = mapped(a.fast.Local), mapped(a.fast.Remote)
		}
		fast := newConn(a.fast, m.network)
		if a.fast.RDMA {
			fast.shmMiss = m.plainMisses.Load()[SHM]
		}
		fast.startKeepAlive(m.config.KeepAlive, m.config.KeepAliveConfig)
		c = fast
	}
	if m.Log.Enabled(context.Background(), slog.LevelDebug) {
		m.Log.Debug("sdpnet: accepted", "address", m.addr, "remote", c.RemoteAddr(), "transport", TransportOf(c))
	}
	return c, nil
}

// mapped gives an IPv4 address the form that a dual-stack socket reports.
func mapped(a netip.AddrPort) netip.AddrPort {
	if !a.Addr().Is4() {
		return a
	}
	return netip.AddrPortFrom(netip.AddrFrom16(a.Addr().As16()), a.Port())
}

func (m *merger) next() accepted {
	m.mu.Lock()
	defer m.mu.Unlock()
	for {
		switch {
		case m.closed:
			return accepted{err: net.ErrClosed}
		case m.expired:
			return accepted{err: os.ErrDeadlineExceeded}
		case m.queued() > 0:
			a := m.queue[m.head]
			m.queue[m.head] = accepted{}
			m.head++
			if a.fast.Stream != nil {
				m.reserved--
				m.plainsTurn = true // even if fast clients never let us wait
			} else {
				m.plainQueued--
			}
			m.wanted.Signal()
			return a
		}
		m.waiting++
		m.wanted.Signal()
		m.arrived.Wait()
		m.waiting--
	}
}

func (m *merger) setDeadline(t time.Time) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return m.plain.SetDeadline(t) // for its error
	}
	m.deadline = t
	m.applyDeadline()
	return nil
}

func (m *merger) applyDeadline() {
	if m.timer != nil {
		m.timer.Stop()
	}
	left := time.Until(m.deadline)
	if m.expired = !m.deadline.IsZero() && left <= 0; m.expired {
		m.arrived.Broadcast()
		m.wanted.Signal()
		_ = m.plain.SetDeadline(m.deadline) // calls off acceptPlain, which clears it
	} else if !m.deadline.IsZero() {
		m.timer = time.AfterFunc(left, func() {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.applyDeadline()
		})
	}
}

func (m *merger) close() error {
	m.startMu.Lock()
	defer m.startMu.Unlock()
	m.mu.Lock()
	if m.closed {
		m.mu.Unlock()
		return net.ErrClosed
	}
	m.closing = true
	m.wanted.Signal()
	m.mu.Unlock()

	// This waits for acceptPlain, which is stuck if a process that shares the
	// socket has made it blocking. The poller needs mu meanwhile.
	err := m.plain.Close()
	<-m.plainDone

	m.mu.Lock()
	// What was taken from the kernel for an Accept goes to it, as no process that
	// shares the socket can have it now.
	for m.plainQueued > 0 && m.waiting > 0 && !m.expired {
		m.wanted.Wait()
	}
	m.closed = true
	queue := m.queue[m.head:]
	m.queue, m.head, m.deadline = nil, 0, time.Time{}
	m.applyDeadline()
	if m.retry != nil {
		m.retry.Stop()
	}
	m.arrived.Broadcast()
	m.mu.Unlock()

	for _, l := range m.fast {
		l.Close()
	}
	var resets sync.WaitGroup
	for _, a := range queue {
		if a.fast.RDMA {
			resets.Go(a.reset) // each may wait for its peer
		} else {
			a.reset()
		}
	}
	resets.Wait()
	m.record.Remove()
	return err
}

func (a accepted) reset() {
	if a.fast.Stream != nil {
		a.fast.Stream.Abort()
	}
	if tcp, ok := a.plain.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	if a.plain != nil {
		a.plain.Close()
	}
}

// backlog is a merger as the fast paths see it: a cm.Queue.
type backlog merger

func (b *backlog) Admit() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.closing:
		return setup.RefusedClosed
	case b.reserved >= b.config.Backlog:
		return setup.RefusedBacklog
	}
	b.reserved++
	return nil
}

func (b *backlog) Deliver(c cm.Conn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		go c.Stream.Abort()
		return
	}
	(*merger)(b).push(accepted{fast: c})
}

func (b *backlog) Withdraw() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.reserved--
}

// proof is a TCP connection that an RDMA handshake is waiting for.
type proof struct {
	reply []byte
	came  bool
}

func (b *backlog) Expect(from netip.AddrPort, reply []byte) (cancel func() (came bool)) {
	from = proofKey(from)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.proofs == nil {
		b.proofs = map[netip.AddrPort]*proof{}
	}
	p := &proof{reply: reply}
	b.proofs[from] = p
	b.wanted.Signal()
	return func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.proofs[from] == p {
			delete(b.proofs, from)
		}
		return p.came
	}
}

func proofKey(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
}
