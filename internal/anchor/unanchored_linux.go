package anchor

import (
	"context"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// A listener of protocol 1, or one on the networks "sdp", "shm" and "rdma", has no
// anchored connections. If it serves TCP, a dial stays there. If not, it resets the
// connection, and the dial may go direct. Only waiting tells the two apart.

const (
	// longestHold is how long a listener may keep an accepted connection and still be
	// about to reset it.
	longestHold = 300 * time.Millisecond

	// A listener that was seen to serve TCP is believed for servesFor, and one that
	// only did not answer for silentFor.
	servesFor = time.Minute
	silentFor = time.Second
)

var errUnanchored = &config.Unavailable{
	Cause:  "the listener's sdpnet is too old to move a TCP connection",
	Remedy: `upgrade it, or dial "sdp"`,
}

// unanchored names such a listener.
type unanchored struct {
	addr  netip.AddrPort
	inode uint32 // of its socket, if that is on this host
}

// servingTCP has the time until which each is believed to.
var servingTCP struct {
	sync.Mutex
	until map[unanchored]time.Time
}

// suspect has OnlyDirect find out about u, unless it is known to serve TCP.
func (p *Plan) suspect(u unanchored, socket syscall.RawConn) error {
	servingTCP.Lock()
	until := servingTCP.until[u]
	servingTCP.Unlock()
	if p.unanchored == nil && time.Now().After(until) {
		if p.unanchored = &u; u.inode != 0 {
			// With our last ACK held back, the listener cannot accept and reset the
			// connection before we have seen that it is the one that was reached.
			setQuickAck(socket, 0)
		}
	}
	return errUnanchored
}

func setQuickAck(socket syscall.RawConn, on int) {
	_ = socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, on) })
}

// OnlyDirect reports whether the dial has reached a listener of ours that resets
// plain clients. a is nil if the dial was reset before it returned.
func (p *Plan) OnlyDirect(ctx context.Context, a stream.Anchor) bool {
	u := p.unanchored
	if u == nil || a == nil {
		return u != nil && u.inode == 0
	}
	socket, _ := a.SyscallConn() // fails only for a nil connection
	local, ns := host.AddrPort(a.LocalAddr()), host.NamespaceOf(socket)
	if u.inode != 0 {
		_, err := ns.FindConnected(p.remote, local)
		if setQuickAck(socket, 1); err != nil {
			return false // the kernel has led us elsewhere
		}
	}
	deadline, _ := ctx.Deadline()
	patience := p.cfg.Patience(deadline)
	believe := servesFor
	var acceptedAt time.Time
	for start, pause := time.Now(), 50*time.Microsecond; ; pause = min(2*pause, 5*time.Millisecond) {
		events := host.Poll(socket, unix.POLLIN)
		if events&unix.POLLERR != 0 {
			return true
		}
		if events != 0 || ctx.Err() != nil || !acceptedAt.IsZero() && time.Since(acceptedAt) > min(patience/10, longestHold) {
			break
		}
		if time.Since(start) > patience {
			if u.inode != 0 {
				believe = silentFor
			}
			break
		}
		if u.inode != 0 && acceptedAt.IsZero() {
			if peer, err := ns.FindConnected(p.remote, local); err == nil && peer.Inode != 0 {
				acceptedAt = time.Now()
			}
		}
		time.Sleep(pause)
	}
	servingTCP.Lock()
	defer servingTCP.Unlock()
	if servingTCP.until == nil || len(servingTCP.until) >= maxListeners {
		servingTCP.until = map[unanchored]time.Time{}
	}
	if ctx.Err() == nil {
		servingTCP.until[*u] = time.Now().Add(believe)
	}
	return false
}
