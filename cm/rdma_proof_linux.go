package cm

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// RDMA ports are not TCP ports, and any user can take one. So the dialer puts a
// nonce and a TCP source port in its Hello, connects from that port after the
// HelloAck, and must read proofOf(nonce) there. It writes nothing.

const (
	// rdmaHandshakeLimit bounds each end's wait for the proof to be made.
	rdmaHandshakeLimit = 20 * time.Second

	// proofGrace is how long a listener still expects the TCP connection of a
	// handshake that has failed, so that it does not reach Accept.
	proofGrace = time.Second
)

var (
	errUnproven = errors.New("no proof of port ownership")

	errNoProof = &config.Unavailable{
		Cause:  "what serves that RDMA port did not show that it owns the TCP port",
		Remedy: "check that TCP reaches it without NAT, and who holds the port: rdma resource show cm_id",
		Err:    errUnproven,
	}
)

func proofOf(nonce [16]byte) []byte {
	sum := sha256.Sum256(nonce[:])
	return sum[:16]
}

// proofPort is the dialer's TCP socket. It keeps its port after the proof, so
// that no other connection gets the same address.
type proofPort struct {
	file *os.File
	addr netip.AddrPort
}

func bindProofPort(local netip.AddrPort) (*proofPort, error) {
	family := unix.AF_INET6
	if local.Addr().Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, &config.Unavailable{Cause: "there is no socket for the RDMA handshake", Remedy: "raise ulimit -n", Err: err}
	}
	p := &proofPort{addr: local}
	if err = unix.Bind(fd, proofSockaddr(local)); err == nil {
		err = p.readAddr(fd)
	}
	if err != nil {
		unix.Close(fd)
		return nil, &config.Unavailable{Cause: "the local address cannot be used", Err: os.NewSyscallError("bind", err)}
	}
	p.file = os.NewFile(uintptr(fd), "tcp")
	return p, nil
}

func (p *proofPort) readAddr(fd int) error {
	sa, err := unix.Getsockname(fd)
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		p.addr = netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		p.addr = netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).WithZone(p.addr.Addr().Zone()), uint16(sa.Port))
	}
	return err
}

func (p *proofPort) Close() error { return p.file.Close() }

// challenge connects to remote and checks that it says want. The end of the RDMA
// link counts as a reset: the kernel of a listener that is just closing may drop
// the connection without one, and we send nothing that would draw it.
func (p *proofPort) challenge(ctx context.Context, remote netip.AddrPort, want []byte, linkOver <-chan struct{}) error {
	raw, err := p.file.SyscallConn()
	if err != nil {
		return err
	}
	_ = p.file.SetDeadline(time.Now().Add(rdmaHandshakeLimit))
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() {
		select {
		case <-linkOver:
			stop(syscall.ECONNRESET)
		case <-waiting.Done():
		}
		_ = p.file.SetDeadline(time.Unix(1, 0))
	}()

	_ = raw.Control(func(fd uintptr) { err = unix.Connect(int(fd), proofSockaddr(remote)) })
	got := make([]byte, len(want))
	if err == nil || errors.Is(err, syscall.EINPROGRESS) {
		// Reading waits for the connection too, and reports its failure.
		_, err = io.ReadFull(p.file, got)
	}
	_ = raw.Control(func(fd uintptr) {
		_ = p.readAddr(int(fd)) // a wildcard has become an address
		// This resets the connection, and may unbind the port.
		host.Dissolve(fd)
		_ = unix.Bind(int(fd), proofSockaddr(p.addr))
	})

	if os.IsTimeout(err) && waiting.Err() != nil {
		err = context.Cause(waiting)
	} else if errors.Is(err, io.EOF) {
		err = syscall.ECONNRESET // as from a listener that died a moment sooner
	}
	errno, isErrno := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil && bytes.Equal(got, want):
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case isErrno:
		return &config.Unavailable{Cause: errNoProof.Cause, Remedy: errNoProof.Remedy, Err: fmt.Errorf("%w: %w", errUnproven, errno)}
	}
	return errNoProof
}

func proofSockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	zone, _ := strconv.ParseUint(host.IndexZone(a).Addr().Zone(), 10, 32)
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port()), ZoneId: uint32(zone)}
}
