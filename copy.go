package sdpnet

import (
	"io"
	"net"
	"runtime"
	"sync"
)

// WriteBuffers writes bufs to c as one Write, and consumes them as
// bufs.WriteTo(c) would. On a fast path they travel as one message if they fit,
// and on a TCP connection in one writev.
func WriteBuffers(c net.Conn, bufs *net.Buffers) (int64, error) {
	fast, ok := c.(*conn)
	if !ok {
		return bufs.WriteTo(c)
	}
	n, err := fast.stream.WriteBuffers(*bufs)
	for left := n; len(*bufs) > 0; *bufs = (*bufs)[1:] {
		first := &(*bufs)[0]
		if len(*first) > left {
			*first = (*first)[left:]
			break
		}
		left -= len(*first)
		*first = nil
	}
	return int64(n), fast.opError("writev", "writev", err)
}

// ReadFrom reads files and sockets straight into link buffers.
func (c *conn) ReadFrom(r io.Reader) (int64, error) {
	n, handled, err := c.fillFrom(r)
	if !handled {
		var rest int64
		rest, err = bufferedCopy(struct{ io.Writer }{c}, r)
		n += rest
	}
	runtime.KeepAlive(c)
	if isEOF(err) {
		return n, err
	}
	return n, c.opError("readfrom", "write", err)
}

// WriteTo writes link buffers straight to files and sockets.
func (c *conn) WriteTo(w io.Writer) (int64, error) {
	n, handled, err := c.drainTo(w)
	if !handled {
		var rest int64
		rest, err = bufferedCopy(struct{ io.Writer }{w}, struct{ io.Reader }{c})
		n += rest
	}
	runtime.KeepAlive(c)
	if isEOF(err) {
		return n, err
	}
	return n, c.opError("writeto", "read", err)
}

var copyBuffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

func bufferedCopy(w io.Writer, r io.Reader) (int64, error) {
	buf := copyBuffers.Get().(*[64 << 10]byte)
	defer copyBuffers.Put(buf)
	return io.CopyBuffer(w, r, buf[:])
}
