package sdpnet

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/cm"
)

// How soon a listener tries again for a fast path that is taken or short of
// resources, at first and at most.
const (
	firstRetry = 50 * time.Millisecond
	lastRetry  = 2 * time.Second
)

// startFastPaths starts what it can. It fails if that leaves nothing to serve.
func (m *merger) startFastPaths(tcp *net.TCPListener) error {
	raw, err := tcp.SyscallConn()
	if err != nil {
		return err
	}
	m.startMu.Lock()
	defer m.startMu.Unlock()
	why, again := m.tryFastPaths(raw)
	if !m.Fallback && m.serving == 0 {
		return why.list(m.offered)
	}
	for _, e := range why.list(m.allowed) {
		m.Log.Debug("sdpnet: not serving a transport", "address", m.addr, "reason", e.Error())
	}
	if again {
		m.retryAfter(raw, firstRetry)
	}
	return nil
}

func (m *merger) retryAfter(raw syscall.RawConn, pause time.Duration) {
	m.retry = time.AfterFunc(pause, func() {
		m.startMu.Lock()
		defer m.startMu.Unlock()
		if m.closed { // which changes only under startMu
			return
		}
		if _, again := m.tryFastPaths(raw); again {
			m.retryAfter(raw, min(2*pause, lastRetry))
		}
	})
}

// tryFastPaths starts those that are not running. It returns why some are not,
// and whether that may pass.
func (m *merger) tryFastPaths(raw syscall.RawConn) (why misses, again bool) {
	forPlain := misses{SHM: errPlainPeer, RDMA: errPlainPeer}
	for _, t := range fastOrder {
		if m.serving.has(t) {
			continue
		}
		l, err := m.listenOn(t, raw)
		if err != nil {
			why[t], forPlain[t] = err, err
			again = again || transient(err)
			continue
		}
		m.fast = append(m.fast, l)
		m.mu.Lock()
		m.serving |= 1 << t
		m.mu.Unlock()
	}
	m.plainMisses.Store(&forPlain)
	return why, again
}

func (m *merger) listenOn(t Transport, raw syscall.RawConn) (io.Closer, error) {
	if err := m.excluded(t); err != nil {
		return nil, err
	}
	if steered(raw) {
		return nil, errSteered
	}
	if t == SHM {
		return cm.ListenSHM(raw, &m.Config, (*backlog)(m))
	}
	a := m.addr.(*net.TCPAddr).AddrPort()
	return cm.ListenRDMA(netip.AddrPortFrom(a.Addr().Unmap(), a.Port()), v6only(raw), &m.Config, (*backlog)(m))
}

func transient(err error) bool {
	for _, errno := range [...]syscall.Errno{syscall.EADDRINUSE, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS} {
		if errors.Is(err, errno) {
			return true
		}
	}
	return false
}

// acceptPlain takes connections from the kernel's socket. It leaves them there
// while nobody is accepting, so that the kernel's backlog still applies and
// other processes that share the socket still get them.
func (m *merger) acceptPlain() {
	defer close(m.plainDone)
	for m.awaitDemand() {
		c, err := m.plain.Accept()
		if err == nil && m.intercept(c) {
			continue
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_ = m.plain.SetDeadline(time.Time{}) // fails only once closed
			continue
		}
		m.mu.Lock()
		closing, heard := m.closing, m.waiting > m.queued()
		if err == nil || heard && !closing {
			m.plainQueued++
			m.push(accepted{plain: c, err: err})
		}
		m.mu.Unlock()
		if err != nil && !heard && !closing {
			time.Sleep(10 * time.Millisecond) // out of descriptors, most likely
		}
	}
}

// awaitDemand waits for a reason to accept. It reports false once closed.
func (m *merger) awaitDemand() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for !m.closing {
		// A handshake that runs over the socket must not wait for Accept.
		handshakes := len(m.proofs) > 0 || m.claim != nil
		asked := !m.expired && m.plainQueued == 0 && (m.plainsTurn || m.waiting > 0)
		if !m.Fallback || handshakes && m.plainQueued < defaultBacklog || asked {
			m.plainsTurn = false
			return true
		}
		m.wanted.Wait()
	}
	return false
}

// intercept deals with a connection that is not for Accept.
func (m *merger) intercept(c net.Conn) bool {
	if m.claim != nil {
		return m.claim(c.(*net.UnixConn))
	}
	from := proofKey(c.RemoteAddr().(*net.TCPAddr).AddrPort())
	m.mu.Lock()
	p := m.proofs[from]
	if p != nil {
		p.came = true
	}
	delete(m.proofs, from)
	m.mu.Unlock()
	switch {
	case p != nil:
		_, _ = c.Write(p.reply) // a few bytes on a new socket: it cannot block
		c.Close()
	case !m.Fallback:
		accepted{plain: c}.reset()
	default:
		return false
	}
	return true
}
