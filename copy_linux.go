package sdpnet

import (
	"errors"
	"io"
	"math"
	"net"
	"os"
	"reflect"
	"syscall"

	"golang.org/x/sys/unix"
)

// rawStream returns the descriptor of v if a read or write on it is all that
// v's own methods do, and cannot wait for anything but a disk.
func rawStream(v any) syscall.RawConn {
	switch v.(type) {
	case *net.TCPConn, *net.UnixConn, *os.File:
	default:
		// io.Copy hands us the above inside wrappers of packages os and net.
		if t := reflect.TypeOf(v); t == nil || t.PkgPath() != "os" && t.PkgPath() != "net" {
			return nil
		}
	}
	sc, ok := v.(syscall.Conn)
	if !ok {
		return nil
	}
	raw, err := sc.SyscallConn()
	if err != nil {
		return nil
	}
	ok = false
	_ = raw.Control(func(fd uintptr) {
		var st unix.Stat_t
		if unix.Fstat(int(fd), &st) != nil {
			return
		}
		flags, err := unix.FcntlInt(fd, unix.F_GETFL, 0)
		switch st.Mode & unix.S_IFMT {
		case unix.S_IFREG:
			ok = err == nil && flags&unix.O_DIRECT == 0
		case unix.S_IFSOCK:
			kind, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_TYPE)
			ok = err == nil && flags&unix.O_NONBLOCK != 0 && kind == unix.SOCK_STREAM
		}
	})
	if !ok {
		return nil
	}
	return raw
}

// awaitInput blocks in the runtime's poller until the descriptor can be read. If
// that is likely, it only checks the descriptor's deadline.
func awaitInput(raw syscall.RawConn, likely bool) error {
	if likely {
		return raw.Read(func(uintptr) bool { return true })
	}
	return raw.Read(func(fd uintptr) bool {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return n > 0 || err != nil
	})
}

// fillFrom is ReadFrom without the copy. If it has not handled all of r, the
// caller goes on in the ordinary way, which also meets and reports any error of
// r's that leaves it in place.
func (c *conn) fillFrom(r io.Reader) (total int64, handled bool, err error) {
	left := int64(math.MaxInt64)
	if lr, ok := r.(*io.LimitedReader); ok {
		left, r = lr.N, lr.R
		defer func() { lr.N -= total }()
	}
	raw := rawStream(r)
	if raw == nil || c.stream.ZeroCopyForced() {
		return 0, false, nil
	}
	var (
		buf     []byte
		n       int
		readErr error
		pollErr error
	)
	read := func(fd uintptr) { n, readErr = unix.Read(int(fd), buf) }
	fill := func(b []byte) int {
		buf, n, readErr = b, 0, nil
		pollErr = raw.Control(read) // raw.Read would wait for r's other readers, holding the stream
		return max(n, 0)
	}
	// An error of ours counts only if r has something to write, so wait for that first.
	for ready := false; left > 0; {
		if awaitInput(raw, ready) != nil {
			return total, false, nil
		}
		k, err := c.stream.Fill(int(min(left, 1<<20)), fill)
		total, left = total+int64(k), left-int64(k)
		ready = k == len(buf)
		switch {
		case errors.Is(err, syscall.ECONNRESET):
			return total, true, err // it is reported only once
		case err != nil || pollErr != nil:
			return total, false, nil
		case errors.Is(readErr, unix.EAGAIN), errors.Is(readErr, unix.EINTR):
		case readErr != nil:
			return total, true, os.NewSyscallError("read", readErr)
		case k == 0:
			return total, true, nil
		}
	}
	return total, true, nil
}

// drainTo is WriteTo without the copy, on the same terms as fillFrom.
func (c *conn) drainTo(w io.Writer) (total int64, handled bool, err error) {
	raw := rawStream(w)
	if raw == nil || c.stream.ZeroCopyForced() {
		return 0, false, nil
	}
	var (
		sink     int
		writeErr error
	)
	write := func(b []byte) (n int) {
		n, writeErr = unix.Write(sink, b)
		return max(n, 0)
	}
	// raw.Write waits for w's other writers, so the stream is not held around it.
	move := func(fd uintptr) bool {
		sink, writeErr = int(fd), nil
		total += int64(c.stream.TryDrain(write))
		return !errors.Is(writeErr, unix.EAGAIN)
	}
	for {
		switch _, err := c.stream.Drain(func([]byte) int { return 0 }); {
		case isEOF(err):
			return total, true, nil
		case err != nil:
			return total, true, c.opError("read", "read", err)
		}
		if raw.Write(move) != nil {
			return total, false, nil
		}
		if writeErr == nil || errors.Is(writeErr, unix.EINTR) {
			continue
		}
		// A file gives its error again, with its name. A socket gives it only once.
		sock, ok := w.(net.Conn)
		if !ok {
			return total, false, nil
		}
		return total, true, &net.OpError{
			Op: "write", Net: sock.LocalAddr().Network(), Source: sock.LocalAddr(), Addr: sock.RemoteAddr(),
			Err: os.NewSyscallError("write", writeErr),
		}
	}
}
