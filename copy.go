package sdpnet

import (
	"io"
	"net"
	"runtime"

	"github.com/sdpnet/sdpnet/internal/stream"
)

// WriteBuffers writes bufs to c as one Write, and consumes them as
// bufs.WriteTo(c) would. On a fast path they travel as one message if they fit,
// and on a TCP connection in one writev.
func WriteBuffers(c net.Conn, bufs *net.Buffers) (int64, error) {
	var h *handle
	switch c := c.(type) {
	case *conn:
		h = &c.handle
	case *anchoredConn:
		h = &c.handle
	default:
		return bufs.WriteTo(c)
	}
	n, err := h.carrier.WriteBuffers(*bufs)
	stream.Consume((*[][]byte)(bufs), n)
	return int64(n), h.opError("writev", "writev", err)
}

// ReadFrom reads files and sockets straight into link buffers.
func (h *handle) ReadFrom(r io.Reader) (int64, error) {
	n, handled, err := stream.FillFrom(h.carrier, r)
	if !handled {
		var rest int64
		rest, err = stream.BufferedCopy(h, r)
		n += rest
	}
	runtime.KeepAlive(h)
	if isEOF(err) {
		return n, err
	}
	return n, h.opError("readfrom", "write", err)
}

// WriteTo writes link buffers straight to files and sockets.
func (h *handle) WriteTo(w io.Writer) (int64, error) {
	n, handled, err := stream.DrainTo(h.carrier, w, func(err error) error { return h.opError("read", "read", err) })
	if !handled {
		var rest int64
		rest, err = stream.BufferedCopy(w, struct{ io.Reader }{h})
		n += rest
	}
	runtime.KeepAlive(h)
	if isEOF(err) {
		return n, err
	}
	return n, h.opError("writeto", "read", err)
}
