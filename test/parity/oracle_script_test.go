//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A model is what the composer knows of one end. It predicts no result; it
// only tells which steps would block, or would have no certain result on TCP.
type model struct {
	index                   int
	peer                    *model
	unread                  int // bytes written to this end and not read yet
	readClosed, writeClosed bool
	readLate, writeLate     bool // the deadline has passed
	closed, lingerZero      bool
}

func (m *model) canWrite() bool {
	// Linux answers data with a reset once both directions are shut down.
	deaf := m.peer.closed || m.peer.readClosed && m.peer.writeClosed
	return !m.closed && !m.writeClosed && !m.writeLate && !deaf
}

func (m *model) canRead() bool { return !m.closed && !m.readClosed && !m.readLate }

// readWaits reports whether a Read would block.
func (m *model) readWaits() bool {
	return m.canRead() && m.unread == 0 && !m.peer.writeClosed && !m.peer.closed
}

type composer struct {
	*rand.Rand
	script []step
	slack  int // how much any TCP takes with no reader
}

// compose makes the script of a seed: a connection's whole life. If the connection
// has a socket, one script in three uses its descriptor.
func compose(seed uint64, hasSocket bool) []step {
	c := &composer{Rand: rand.New(rand.NewPCG(seed, 0)), slack: 1 << 20}
	ends := [2]*model{{index: 0}, {index: 1}}
	ends[0].peer, ends[1].peer = ends[1], ends[0]
	moves := []struct {
		weight int
		add    func(*model)
	}{
		{30, c.write}, {30, c.read}, {6, c.transfer}, {2, c.duplex}, {1, c.overfill}, {5, c.wakeRead},
		{8, c.deadline}, {2, c.halfClose}, {6, c.option}, {3, c.pause},
	}
	play := func(steps int) {
		for range steps {
			if hasSocket && seed%3 == 0 && c.IntN(5) == 0 {
				c.descriptor(ends[c.IntN(2)])
			}
			pick := c.IntN(93) // the sum of the weights
			for _, move := range moves {
				if pick -= move.weight; pick < 0 {
					move.add(ends[c.IntN(2)])
					break
				}
			}
		}
	}
	play(c.IntN(80))
	first := ends[c.IntN(2)]
	if c.close(first) {
		play(c.IntN(12))
		c.outlive(first.peer)
	}
	c.call(first.peer, "Close", sdpnet.Conn.Close)
	first.peer.closed = true
	play(c.IntN(4))
	return c.script
}

func (c *composer) add(m *model, name string, run func(e *end) string) {
	c.script = append(c.script, step{name, m.index, run})
}

func (c *composer) call(m *model, name string, f func(sdpnet.Conn) error) {
	c.add(m, name, func(e *end) string { return e.report(0, f(e.Conn)) })
}

// size picks up to limit bytes, evenly over the magnitudes, and often beside a
// power of two, with or without room for a message header.
func (c *composer) size(limit int) int {
	n := 1 << c.IntN(23)
	if c.IntN(3) == 0 {
		n += []int{-17, -16, -15, -1, 0, 1}[c.IntN(6)]
	} else {
		n = c.IntN(n + 1)
	}
	if n < 0 || n > limit {
		return c.IntN(min(limit, 1000) + 1)
	}
	return n
}

// A sender writes n bytes in one call.
type sender func(e *end, n int) (int64, error)

func (c *composer) sender() (string, sender) {
	// The misalignment of the buffer, and where to cut it.
	skew, cut := c.IntN(64), c.Float64()
	name := []string{"Write", "Write", "WriteBuffers", "ReadFrom"}[c.IntN(4)]
	return name, func(e *end, n int) (took int64, err error) {
		data := make([]byte, skew+n)[skew:]
		ahead := e.out
		_, _ = ahead.Read(data)
		switch name {
		case "Write":
			took, err = counted(e.Write(data))
		case "WriteBuffers":
			at := int(cut * float64(n))
			took, err = sdpnet.WriteBuffers(e.Conn, &net.Buffers{data[:at/100], nil, data[at/100 : at], data[at:]})
		case "ReadFrom":
			ahead = e.out
			took, err = e.ReadFrom(io.LimitReader(&ahead, int64(n)))
		}
		clear(data) // the caller owns it again
		e.out.Offset += took
		return took, err
	}
}

// upTo checks a stream, and fails with errOther once it has reached an offset.
type upTo struct {
	*testnet.Stream
	offset int64
}

func (w upTo) Write(p []byte) (int, error) {
	n, err := w.Stream.Write(p)
	if err == nil && w.Offset >= w.offset {
		err = errOther
	}
	return n, err
}

// receiver picks a way to read n bytes, which are all that will be written.
func (c *composer) receiver(n int) (string, func(e *end) string) {
	if c.IntN(4) == 0 {
		return "WriteTo", func(e *end) string { return e.report(e.WriteTo(upTo{&e.in, e.in.Offset + int64(n)})) }
	}
	size := max(c.size(4<<20), n/300+1)
	return fmt.Sprint("Reads of ", size), func(e *end) string { return e.report(0, e.in.Receive(e, n, size)) }
}

func (c *composer) write(m *model) {
	n := c.size(max(c.slack-m.peer.unread, 0))
	if m.canWrite() {
		m.peer.unread += n
	} else if !m.closed && !m.writeLate && (!m.writeClosed || m.peer.closed) {
		return // it would draw a reset
	}
	name, send := c.sender()
	c.add(m, fmt.Sprintf("%s(%d)", name, n), func(e *end) string { return e.report(send(e, n)) })
}

// insistent reads past the EOFs that TCP gives, after CloseRead, while data is
// still on its way.
type insistent struct{ io.Reader }

func (r insistent) Read(p []byte) (int, error) {
	for {
		if n, err := r.Reader.Read(p); !errors.Is(err, io.EOF) {
			return n, err
		}
		time.Sleep(100 * time.Microsecond)
	}
}

func (c *composer) read(m *model) {
	switch {
	case c.IntN(20) == 0:
		c.add(m, "Read(0)", func(e *end) string { return e.report(counted(e.Read(nil))) })
	case m.readWaits():
		wait := time.Duration(c.IntN(500)) * time.Microsecond
		c.add(m, fmt.Sprint("Read for ", wait), func(e *end) string {
			return e.report(0, errors.Join(e.SetReadDeadline(time.Now().Add(wait)), e.in.Receive(e, 1, 1), e.SetReadDeadline(never)))
		})
	case m.closed || m.readLate || m.unread == 0:
		c.add(m, "Read", func(e *end) string { return e.report(0, e.in.Receive(e, 100, 100)) })
	case m.readClosed:
		n := m.unread
		m.unread = 0
		c.add(m, fmt.Sprintf("Read(%d) after CloseRead", n), func(e *end) string {
			return e.report(0, e.in.Receive(insistent{e}, n, n))
		})
	case c.IntN(2) == 0:
		n := max(c.size(m.unread), 1)
		m.unread -= n
		c.add(m, fmt.Sprintf("Read(%d)", n), func(e *end) string { return e.report(0, e.in.Receive(e, n, n)) })
	default:
		name, receive := c.receiver(m.unread)
		c.add(m, fmt.Sprintf("%s (%d bytes)", name, m.unread), receive)
		m.unread = 0
	}
}

// together runs f and g at once.
func together(f, g func() string) string {
	result := make(chan string, 1)
	go func() { result <- f() }()
	second := g()
	return <-result + "; " + second
}

// flow returns a write of any size from m, with a peer that reads everything.
func (c *composer) flow(m *model) (string, func(e *end) string) {
	n := 1 + c.IntN(testenv.Scale(3<<20, 1<<20)>>c.IntN(5))
	sendName, send := c.sender()
	receiveName, receive := c.receiver(m.peer.unread + n)
	m.peer.unread = 0
	// Either side may be the one that waits.
	lag := time.Duration(c.IntN(3000)-1500) * time.Microsecond * time.Duration(c.IntN(2))
	return fmt.Sprintf("%s(%d) to %s %v later", sendName, n, receiveName, lag), func(e *end) string {
		return together(
			func() string { time.Sleep(-lag); return e.report(send(e, n)) },
			func() string { time.Sleep(lag); return receive(e.peer) })
	}
}

func (c *composer) transfer(m *model) {
	if m.canWrite() && m.peer.canRead() {
		name, run := c.flow(m)
		c.add(m, name, run)
	}
}

func (c *composer) duplex(m *model) {
	if !m.canWrite() || !m.canRead() || !m.peer.canWrite() || !m.peer.canRead() {
		return
	}
	outName, out := c.flow(m)
	inName, in := c.flow(m.peer)
	c.add(m, outName+", and back "+inName, func(e *end) string {
		return together(func() string { return out(e) }, func() string { return in(e.peer) })
	})
}

// overfill lets a write time out, and has the peer read exactly what it counted.
func (c *composer) overfill(m *model) {
	if !m.canWrite() || !m.peer.canRead() {
		return
	}
	m.peer.unread = 0
	name, send := c.sender()
	wait := time.Duration(c.IntN(testenv.Scale(6, 200))) * time.Millisecond
	c.add(m, fmt.Sprint(name, " for ", wait, ", then the peer reads"), func(e *end) string {
		err := e.SetWriteDeadline(time.Now().Add(wait))
		for err == nil {
			_, err = send(e, 1<<20)
		}
		unread := int(e.out.Offset - e.peer.in.Offset)
		return e.report(0, errors.Join(err, e.SetWriteDeadline(never), e.peer.in.Receive(e.peer, unread, 1<<20)))
	})
}

// wakeRead blocks a Read, with a buffer of any size, and then ends its wait.
func (c *composer) wakeRead(m *model) {
	if !m.readWaits() {
		return
	}
	size, lag := 1+c.size(1<<20), time.Duration(c.IntN(1<<c.IntN(12)))*time.Microsecond
	var name string
	var wake func(e *end) error
	switch pick := c.IntN(12); {
	case pick == 0:
		name, wake, m.readClosed = "CloseRead", func(e *end) error { return e.CloseRead() }, true
	case pick == 1 && !m.writeClosed && (!m.peer.readClosed || m.peer.unread == 0):
		name, wake, m.peer.writeClosed = "the peer's CloseWrite", func(e *end) error { return e.peer.CloseWrite() }, true
	case pick > 4 && m.peer.canWrite():
		name, wake = "a byte", func(e *end) error { return e.peer.out.Send(e.peer, 1, 1) }
	default:
		name, wake, m.readLate = "a deadline", func(e *end) error { return e.SetReadDeadline(longAgo) }, true
	}
	c.add(m, fmt.Sprintf("Read(%d) woken by %s after %v", size, name, lag), func(e *end) string {
		return together(func() string {
			buf := make([]byte, size)
			n, err := e.Read(buf)
			if _, bad := e.in.Write(buf[:n]); bad != nil {
				err = bad
			}
			return e.report(int64(n), err)
		}, func() string { time.Sleep(lag); return e.report(0, wake(e)) })
	})
}

func (c *composer) deadline(m *model) {
	offset := []time.Duration{0, 0, time.Hour, time.Hour, -time.Second}[c.IntN(5)]
	name, set := "SetDeadline", sdpnet.Conn.SetDeadline
	switch c.IntN(4) {
	case 0:
		name, set, m.readLate = "SetReadDeadline", sdpnet.Conn.SetReadDeadline, offset < 0
	case 1:
		name, set, m.writeLate = "SetWriteDeadline", sdpnet.Conn.SetWriteDeadline, offset < 0
	default:
		m.readLate, m.writeLate = offset < 0, offset < 0
	}
	c.call(m, fmt.Sprintf("%s(%v)", name, offset), func(conn sdpnet.Conn) error {
		if offset == 0 {
			return set(conn, never)
		}
		return set(conn, time.Now().Add(offset))
	})
}

func (c *composer) halfClose(m *model) {
	if m.unread > 0 && (m.readClosed || m.writeClosed) {
		return // data on its way could draw a reset
	}
	// Once both FINs are through, TCP says ENOTCONN.
	over := m.writeClosed && (m.peer.writeClosed || m.peer.closed)
	name, shut := "CloseWrite", sdpnet.Conn.CloseWrite
	if c.IntN(3) == 0 {
		name, shut, m.readClosed = "CloseRead", sdpnet.Conn.CloseRead, true
	} else {
		m.writeClosed = true
	}
	c.call(m, name, func(conn sdpnet.Conn) error {
		if err := shut(conn); !over || !errors.Is(err, syscall.ENOTCONN) {
			return err
		}
		return nil
	})
}

func (c *composer) option(m *model) {
	on, n := c.IntN(3) != 0, 200_000+c.IntN(8<<20)
	switch c.IntN(8) {
	case 0, 1:
		c.call(m, fmt.Sprint("SetNoDelay ", on), func(conn sdpnet.Conn) error { return conn.SetNoDelay(on) })
	case 2:
		c.call(m, fmt.Sprint("SetKeepAlive ", on), func(conn sdpnet.Conn) error { return conn.SetKeepAlive(on) })
	case 3:
		c.call(m, "SetKeepAlivePeriod", func(conn sdpnet.Conn) error { return conn.SetKeepAlivePeriod(time.Second) })
	case 4, 5:
		seconds := c.IntN(2) - 1
		m.lingerZero = seconds == 0
		c.call(m, fmt.Sprint("SetLinger ", seconds), func(conn sdpnet.Conn) error { return conn.SetLinger(seconds) })
	case 6:
		c.call(m, fmt.Sprint("SetReadBuffer ", n), func(conn sdpnet.Conn) error { return conn.SetReadBuffer(n) })
		c.slack = 64 << 10
	case 7:
		c.call(m, fmt.Sprint("SetWriteBuffer ", n), func(conn sdpnet.Conn) error { return conn.SetWriteBuffer(n) })
		c.slack = 64 << 10
	}
}

// pause lets the timers of a stalled reader run.
func (c *composer) pause(m *model) {
	d := time.Duration(c.IntN(3000)) * time.Microsecond
	c.add(m, fmt.Sprint("sleep ", d), func(*end) string { time.Sleep(d); return "" })
}

// close closes the first end, and reports whether that was a clean close. If
// not, it also adds what the survivor sees.
func (c *composer) close(m *model) (clean bool) {
	if c.IntN(2) == 0 && m.canRead() && m.unread > 0 {
		name, receive := c.receiver(m.unread)
		c.add(m, name+" (the rest)", receive)
		m.unread = 0
	}
	// Data that is still on its way makes a reset only when it arrives.
	certain := m.lingerZero
	if c.IntN(5) == 0 && m.unread == 0 && m.canRead() && m.peer.canWrite() {
		m.unread, certain = 9, true
		c.add(m, "Read(1) of 10", func(e *end) string {
			return e.report(0, errors.Join(e.peer.out.Send(e.peer, 10, 10), e.in.Receive(e, 1, 1)))
		})
	}
	c.call(m, "Close", sdpnet.Conn.Close)
	m.closed = true
	if m.unread == 0 && !m.lingerZero {
		return true
	}

	survivor := m.peer
	readClosed := survivor.readClosed
	certain = certain && !m.writeClosed && !readClosed
	c.call(survivor, "SetDeadline(0)", func(conn sdpnet.Conn) error { return conn.SetDeadline(never) })
	c.add(survivor, "Read to the end", func(e *end) string {
		err := e.in.Drain(e)
		eof := errors.Is(err, io.EOF)
		if lost := e.peer.out.Offset - e.in.Offset; eof && lost != 0 && !readClosed {
			return fmt.Sprint(broken, "a clean EOF after losing bytes: ", lost)
		}
		if !certain && (eof || errors.Is(err, syscall.ECONNRESET)) {
			return "EOF or reset"
		}
		return e.report(0, err)
	})
	c.writeUntilError(survivor, certain)
	return false
}

// outlive has m find out that its peer has closed cleanly.
func (c *composer) outlive(m *model) {
	m.readLate, m.writeLate = false, false
	c.call(m, "SetDeadline(0)", func(conn sdpnet.Conn) error { return conn.SetDeadline(never) })
	if m.unread > 0 {
		n := m.unread
		m.unread = 0
		c.add(m, fmt.Sprintf("Read(%d)", n), func(e *end) string { return e.report(0, e.in.Receive(insistent{e}, n, n)) })
	}
	c.read(m)
	c.add(m, "WriteTo", func(e *end) string { return e.report(e.WriteTo(&e.in)) })
	c.writeUntilError(m, !m.readClosed)
	if !m.readClosed {
		c.read(m)
	}
}

func (c *composer) writeUntilError(m *model, certain bool) {
	c.add(m, "Write until it fails", func(e *end) string {
		err := writeUntilError(e)
		if !certain && gone(err) {
			return "EPIPE or reset"
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return broken + "a deadline that was cleared has fired"
		}
		return e.report(0, err)
	})
}
