package stream

import (
	"errors"
	"io"
	"math"
	"net"
	"os"
	"reflect"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/sdpgo/bridge"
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
	if known := bridge.ConnOf(sc); known != nil && known.HasStream() {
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

// awaitInput blocks in the runtime's poller until the descriptor can be read. It
// reports false if that would give no byte, but the end or an error.
func awaitInput(raw syscall.RawConn) (bytes bool) {
	have := func(fd uintptr) bool {
		n, err := unix.IoctlGetInt(int(fd), unix.TIOCINQ)
		return err == nil && int32(n) != 0
	}
	err := raw.Read(func(fd uintptr) bool {
		if bytes = have(fd); bytes {
			return true
		}
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		bytes = n > 0 && have(fd)
		return n > 0 || err != nil
	})
	return bytes && err == nil
}

// FillFrom is ReadFrom without the copy. If it has not handled all of r, the
// caller goes on in the ordinary way, which also meets the end of r, and any error
// that stays in place.
func FillFrom(c Lender, r io.Reader) (total int64, handled bool, err error) {
	left := int64(math.MaxInt64)
	if lr, ok := r.(*io.LimitedReader); ok {
		left, r = lr.N, lr.R
		defer func() { lr.N -= total }()
	}
	raw := rawStream(r)
	if raw == nil || c.ZeroCopyForced() {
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
		buf = b
		pollErr = raw.Control(read) // raw.Read would wait for r's other readers, holding the stream
		return max(n, 0)
	}
	// An error of ours counts only if r has something to write, so wait for that first.
	for left > 0 {
		if !awaitInput(raw) {
			return total, false, nil
		}
		n, readErr = 0, nil
		k, err := c.Fill(int(min(left, 1<<20)), fill)
		total, left = total+int64(k), left-int64(k)
		switch {
		case err != nil && k < n:
			// A file takes back what was not sent, as with sendfile.
			_ = raw.Control(func(fd uintptr) { _, _ = unix.Seek(int(fd), int64(k-n), io.SeekCurrent) })
			return total, true, err
		case err != nil && !repeats(err):
			return total, true, err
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

// repeats reports whether the next Write would fail with err too. Any other error
// is given only once.
func repeats(err error) bool {
	return errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, net.ErrClosed) || errors.Is(err, syscall.EPIPE)
}

// DrainTo is WriteTo without the copy, on the same terms as FillFrom. readError
// wraps an error of c's.
func DrainTo(c Lender, w io.Writer, readError func(error) error) (total int64, handled bool, err error) {
	raw := rawStream(w)
	if raw == nil || c.ZeroCopyForced() {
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
		total += int64(c.TryDrain(write))
		return !errors.Is(writeErr, unix.EAGAIN)
	}
	for {
		_, err := c.Drain(func([]byte) int { return 0 })
		copied := errors.Is(err, errNothingToLend)
		if copied {
			var n int
			if n, err, writeErr = copyOnce(w, c); writeErr != nil {
				return total + int64(n), true, writeErr
			}
			total += int64(n)
		}
		switch {
		case errors.Is(err, io.EOF):
			return total, true, nil
		case err != nil:
			return total, true, readError(err)
		case copied:
			continue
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
