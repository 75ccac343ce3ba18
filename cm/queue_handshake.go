package cm

import (
	"net"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
)

// The socket's connections that belong to the handshakes of direct ones.

// portProof is a TCP connection that an RDMA handshake is waiting for.
type portProof struct {
	reply []byte
	came  bool
}

// expect has the TCP connection that comes from the given address answered with reply and
// closed, instead of accepted, until cancel is called, which reports whether it came.
func (q *Queue) expect(from netip.AddrPort, reply []byte) (cancel func() (came bool)) {
	from = plainAddr(from)
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.proofs == nil {
		q.proofs = map[netip.AddrPort]*portProof{}
	}
	p := &portProof{reply: reply}
	q.proofs[from] = p
	q.runAheadIfNeeded()
	return func() bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.proofs[from] == p {
			delete(q.proofs, from)
		}
		if q.runsAhead && !q.needsAhead() {
			q.callOff()
		}
		return p.came
	}
}

// noteVisit says that the connection from that address was made only to pass the
// firewall. If its dialer has closed it before Accept, its mark can no longer say so.
func (q *Queue) noteVisit(from netip.AddrPort) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.visited = true
	q.visits.put(plainAddr(from), true, time.Hour) // unless another process accepts it
}

// intercept deals with a connection that is not for Accept.
func (q *Queue) intercept(c net.Conn) bool {
	tcp, ok := c.(*net.TCPConn)
	if !ok || !q.DirectOnly && len(q.proofs) == 0 && !q.visited {
		return false
	}
	from := plainAddr(host.AddrPort(c.RemoteAddr()))
	p := q.proofs[from]
	visited := q.visits.get(from)
	delete(q.proofs, from)
	q.visits.forget(from)
	switch {
	case p != nil:
		p.came = true
		_, _ = c.Write(p.reply) // a few bytes on a new socket: it cannot block
		c.Close()
	case q.DirectOnly:
		reset(c)
	case visited && endedEmpty(tcp):
		c.Close()
	default:
		return false
	}
	return true
}

// endedEmpty reports whether c's peer has closed it without sending a byte.
func endedEmpty(c *net.TCPConn) bool {
	raw, _ := c.SyscallConn() // fails only for a nil connection
	at, err := host.TCPOffsets(raw, false)
	return err == nil && at.PeerEnded && at.Arrived == 0
}

// needsAhead reports whether a handshake must not wait for Accept.
func (q *Queue) needsAhead() bool {
	return !q.closed && q.socket != nil && q.plain < DefaultBacklog && (q.DirectOnly || q.claim != nil || len(q.proofs) > 0)
}

func (q *Queue) runAheadIfNeeded() {
	if !q.runsAhead && q.needsAhead() {
		q.runsAhead = true
		q.ahead.Go(q.acceptAhead)
	}
}

func (q *Queue) acceptAhead() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.needsAhead() {
		if q.calledOff && q.inKernel > 0 {
			q.changed.Wait()
			continue
		}
		switch c, err := q.fromKernel(); {
		case c != nil && q.closed:
			reset(c)
		case c != nil:
			q.plain++
			q.push(Item{Plain: c})
		case err != nil && !q.closed:
			q.mu.Unlock()
			time.Sleep(10 * time.Millisecond) // out of descriptors, most likely
			q.mu.Lock()
		}
	}
	q.runsAhead = false
}
