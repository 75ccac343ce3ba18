package sdpgo

import (
	"errors"
	"io"
	"net"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/sdpgo/bridge"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/stream"
)

type conn struct {
	stream *listedStream // nil for a plain connection
	misses *config.Misses
}

var _ bridge.Conn = conn{}

func newConn(c *net.TCPConn, s *stream.Stream, misses *config.Misses) conn {
	if s == nil {
		status.NotePlain(misses.Causes())
		return conn{misses: misses}
	}
	s.Expose() // programs find a *net.TCPConn's descriptor by reflection
	listed := &listedStream{s, status.ConnRecord{
		Source: s, Transport: s.Offered(), Local: c.LocalAddr(), Remote: c.RemoteAddr(),
	}}
	listed.record.Add()
	return conn{listed, misses}
}

func (c conn) Stream() Stream {
	if c.stream == nil {
		return nil
	}
	return c.stream
}

func (c conn) HasStream() bool { return c.stream != nil }

func (c conn) Chosen() uint8 {
	if c.stream == nil {
		return uint8(config.TCP)
	}
	return uint8(c.stream.Chosen())
}

func (c conn) Report() bridge.Report {
	if c.stream == nil {
		return bridge.NewReport(status.Stream{}, *c.misses)
	}
	st, misses := c.stream.Status(), *c.misses
	misses[st.Offered] = st.Why
	return bridge.NewReport(st, misses)
}

// listedStream is a stream that sdpcat ls shows.
type listedStream struct {
	*stream.Stream
	record status.ConnRecord
}

func (s *listedStream) Close() error {
	err := s.Stream.Close()
	if !errors.Is(err, net.ErrClosed) {
		s.record.Remove()
	}
	return err
}

func (s *listedStream) Writev(buffers *[][]byte) (int64, error) {
	n, err := s.WriteBuffers(*buffers)
	stream.Consume(buffers, n)
	return int64(n), err
}

func (s *listedStream) FillFrom(r io.Reader) (int64, bool, error) {
	return stream.FillFrom(s.Stream, r)
}
