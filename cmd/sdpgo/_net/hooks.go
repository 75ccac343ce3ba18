// Sdpgo adds this file to package net. A function named plain_f is package
// net's own f.

package net

import (
	"context"
	"internal/poll"
	"io"
	"os"
	"runtime"
	"syscall"
	"time"

	plain "net" // which becomes the library's copy

	"github.com/sdpnet/sdpnet/internal/sdpgo"
)

func init() { syscall.SdpgoTaps = sdpgo.Taps }

// sdpgoState is what the library has to do with a netFD. It does not change once
// the program has the netFD.
type sdpgoState struct {
	// socket is where netFD.pfd has moved, if there is a stream or a listener.
	// The library thus holds nothing that leads to the netFD, whose finalizer
	// still closes what the program forgets.
	socket *poll.FD

	listener sdpgo.Listener
	stream   sdpgo.Stream
	conn     sdpgo.Conn // also without a stream, when it knows why
}

// sdpgoLend moves the socket into a connection of the library's package net. It
// moves back unless use sets a listener, or a conn that has a stream.
func (fd *netFD) sdpgoLend(use func(*plain.TCPConn, *sdpgoState) error) error {
	local, _ := fd.laddr.(*TCPAddr)
	remote, _ := fd.raddr.(*TCPAddr)
	anchor, socket := plain.Adopt(&fd.pfd, fd.family, fd.sotype, fd.net, local.AddrPort(), remote.AddrPort())
	state := new(sdpgoState)
	err := use(anchor, state)
	if state.conn != nil {
		state.stream = state.conn.Stream()
	}
	if fd.sdpgo = state; state.stream == nil && state.listener == nil {
		fd.pfd = *socket
		return err
	}
	state.socket = socket
	fd.pfd = poll.FD{Sysfd: socket.Sysfd} // some programs find the number by reflection
	runtime.SetFinalizer(fd, nil)
	runtime.SetFinalizer(fd, func(fd *netFD) { go fd.Close() }) // Close may wait, and finalizers must not
	return err
}

func (fd *netFD) sdpgoListen(settings sdpgo.Settings) error {
	return fd.sdpgoLend(func(c *plain.TCPConn, state *sdpgoState) (err error) {
		state.listener, err = settings.Listen(c)
		return err
	})
}

func socket(ctx context.Context, network string, family, sotype, proto int, ipv6only bool, laddr, raddr sockaddr,
	control func(context.Context, string, string, syscall.RawConn) error) (fd *netFD, err error) {
	_, listens := laddr.(*TCPAddr)
	_, dials := raddr.(*TCPAddr)
	var settings sdpgo.Settings
	if listens || dials {
		if settings, err = sdpgo.SettingsFor(ctx); err != nil {
			return nil, err
		}
	}
	var dial sdpgo.Dial
	if own := control; settings != nil && dials {
		control = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
			if own != nil {
				if err := own(ctx, network, address, raw); err != nil {
					return err
				}
			}
			dial = settings.Dial(ctx, network, address, raw, own != nil)
			return nil
		}
	}

	switch fd, err = plain_socket(ctx, network, family, sotype, proto, ipv6only, laddr, raddr, control); {
	case err != nil:
		if dial != nil {
			dial.Failed()
		}
		return nil, err
	case dial != nil:
		err = fd.sdpgoLend(func(c *plain.TCPConn, state *sdpgoState) (err error) {
			state.conn, err = dial.Connected(ctx, c)
			return err
		})
	case settings != nil && !dials:
		err = fd.sdpgoListen(settings)
	}
	if err != nil {
		fd.Close()
		return nil, err
	}
	return fd, nil
}

func fileListener(f *os.File) (Listener, error) {
	l, err := plain_fileListener(f)
	tcp, ok := l.(*TCPListener)
	if !ok {
		return l, err
	}
	settings, err := sdpgo.SettingsFor(context.Background())
	if settings != nil {
		err = tcp.fd.sdpgoListen(settings)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (fd *netFD) accept() (*netFD, error) {
	listener := fd.sdpgoSocket().listener
	if listener == nil {
		return fd.plain_accept()
	}
	for listener.Accepting(); ; {
		accepted, err := fd.plain_accept()
		if err != nil {
			return nil, err
		}
		accepted.sdpgoLend(func(c *plain.TCPConn, state *sdpgoState) error {
			state.conn = listener.Accepted(c)
			return nil
		})
		if accepted.sdpgo.conn != nil {
			return accepted, nil
		}
		accepted.Close()
	}
}

// The next three keep sendfile and splice away from the socket of a stream.

func (c *TCPConn) readFrom(r io.Reader) (int64, error) {
	if stream := c.fd.sdpgoSocket().stream; stream != nil {
		n, handled, err := stream.FillFrom(r)
		if handled {
			return n, wrapSyscallError(writeSyscallName, err)
		}
		rest, err := genericReadFrom(c, r)
		return n + rest, err
	}
	source := r
	if limited, ok := r.(*io.LimitedReader); ok {
		source = limited.R
	}
	if wrapper, ok := source.(tcpConnWithoutWriteTo); ok {
		source = wrapper.TCPConn
	}
	if from, ok := source.(*TCPConn); ok && from.fd.sdpgoSocket().stream != nil {
		return genericReadFrom(c, r)
	}
	return c.plain_readFrom(r)
}

func (c *TCPConn) writeTo(w io.Writer) (int64, error) {
	if c.fd.sdpgoSocket().stream != nil {
		return genericWriteTo(c, w)
	}
	return c.plain_writeTo(w)
}

func (c *rawConn) PollFD() *poll.FD {
	if c.ok() && c.fd.sdpgo != nil && c.fd.sdpgo.socket != nil {
		return nil
	}
	return c.plain_PollFD()
}

// The next three are for a program that imports the library: see packages status and bridge.

func (*Dialer) SdpgoJoin(guest any) (host any) { return sdpgo.Join(guest) }

func (c *rawConn) SdpgoConn() any {
	if c.fd.sdpgo == nil {
		return nil
	}
	return c.fd.sdpgo.conn
}

func (c *rawConn) SdpgoRelease() {
	if listener := c.fd.sdpgoSocket().listener; listener != nil {
		listener.Close()
	}
}

// An sdpgoSocket stands in for netFD.pfd. What it does not define goes straight to
// the socket.
type sdpgoSocket struct {
	*poll.FD
	stream   sdpgo.Stream
	listener sdpgo.Listener
}

func (fd *netFD) sdpgoSocket() sdpgoSocket {
	if s := fd.sdpgo; s != nil && s.socket != nil {
		return sdpgoSocket{s.socket, s.stream, s.listener}
	}
	return sdpgoSocket{FD: &fd.pfd}
}

func (s sdpgoSocket) Read(p []byte) (int, error) {
	if s.stream != nil {
		return s.stream.Read(p)
	}
	return s.FD.Read(p)
}

func (s sdpgoSocket) Write(p []byte) (int, error) {
	if s.stream != nil {
		return s.stream.Write(p)
	}
	return s.FD.Write(p)
}

func (s sdpgoSocket) Writev(v *[][]byte) (int64, error) {
	if s.stream != nil {
		return s.stream.Writev(v)
	}
	return s.FD.Writev(v)
}

func (s sdpgoSocket) Close() error {
	if s.stream != nil {
		return s.stream.Close()
	}
	if s.listener != nil {
		s.listener.Close()
	}
	return s.FD.Close()
}

func (s sdpgoSocket) Shutdown(how int) error {
	switch {
	case s.stream == nil:
		return s.FD.Shutdown(how)
	case how == syscall.SHUT_RD:
		return s.stream.CloseRead()
	}
	return s.stream.CloseWrite()
}

func (s sdpgoSocket) Dup() (int, string, error) {
	if s.stream != nil {
		if err := s.stream.Detach(); err != nil {
			return -1, "", err
		}
	}
	if s.listener != nil {
		s.listener.Share()
	}
	return s.FD.Dup()
}

func (s sdpgoSocket) SetsockoptLinger(level, name int, linger *syscall.Linger) error {
	switch {
	case s.stream == nil:
		return s.FD.SetsockoptLinger(level, name, linger)
	case linger.Onoff == 0:
		return s.stream.SetLinger(-1)
	}
	return s.stream.SetLinger(int(linger.Linger))
}

func (s sdpgoSocket) SetDeadline(t time.Time) error {
	if s.stream != nil {
		return s.stream.SetDeadline(t)
	}
	return s.FD.SetDeadline(t)
}

func (s sdpgoSocket) SetReadDeadline(t time.Time) error {
	if s.stream != nil {
		return s.stream.SetReadDeadline(t)
	}
	return s.FD.SetReadDeadline(t)
}

func (s sdpgoSocket) SetWriteDeadline(t time.Time) error {
	if s.stream != nil {
		return s.stream.SetWriteDeadline(t)
	}
	return s.FD.SetWriteDeadline(t)
}

func (s sdpgoSocket) RawControl(f func(uintptr)) error {
	if s.stream != nil {
		return s.stream.RawControl(f)
	}
	return s.FD.RawControl(f)
}

func (s sdpgoSocket) RawRead(f func(uintptr) bool) error {
	if s.stream != nil {
		return s.stream.RawRead(f)
	}
	return s.FD.RawRead(f)
}

func (s sdpgoSocket) RawWrite(f func(uintptr) bool) error {
	if s.stream != nil {
		return s.stream.RawWrite(f)
	}
	return s.FD.RawWrite(f)
}
