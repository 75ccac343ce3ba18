package sdp

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
)

// puppet is a peer that sends whatever the test likes.
type puppet struct {
	*testing.T
	pair   *memlink.Pair
	link   link.Link
	victim *Conn

	sent, received uint32
	inbox          [][]byte // what the victim has sent, less credit updates
}

const puppetBufs = 6

type deaf struct{}

func (deaf) Notify() {}

// against runs f with a puppet at end 0, and the engine at end 1.
func against(t *testing.T, s scene, f func(p *puppet)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		p := &puppet{T: t, pair: memlink.New(s.link)}
		p.link = p.pair.End(0)
		p.link.Start(deaf{})
		l := p.pair.End(1)
		p.victim = Open(l, NewHello(l, &s.b), NewHello(p.link, &s.a), &s.b)
		defer func() {
			p.victim.Abort()
			time.Sleep(forever)
			require.True(t, p.pair.Closed(1))
			require.Zero(t, status.Buffered.Load())
		}()
		f(p)
	})
}

// listen takes what the victim has sent.
func (p *puppet) listen() {
	synctest.Wait()
	for m, _ := p.link.Next(); m != nil; m, _ = p.link.Next() {
		if p.received = parseHeader(m).seq; len(m) > headerLen || mid(m[0]) != midData {
			p.inbox = append(p.inbox, slices.Clone(m))
		}
		p.link.Release(1)
	}
}

// message is a well-formed next message.
func (p *puppet) message(id mid, body []byte) []byte {
	p.listen()
	p.sent++
	m := append(make([]byte, headerLen), body...)
	header{mid: id, bufs: puppetBufs, length: uint32(len(m)), serial: serial{seq: p.sent, ack: p.received}}.put(m)
	return m
}

func (p *puppet) sendRaw(m []byte) {
	if b := p.link.Reserve(max(len(m), 1)); b != nil {
		p.link.Commit(copy(b, m), false)
	}
	p.link.Nudge()
	synctest.Wait()
}

func (p *puppet) send(id mid, body []byte) { p.sendRaw(p.message(id, body)) }

// expect returns the body of the victim's next message, which must be an id.
func (p *puppet) expect(id mid) []byte {
	p.Helper()
	p.listen()
	require.NotEmpty(p, p.inbox, "no message %#x", id)
	m := p.inbox[0]
	p.inbox = p.inbox[1:]
	require.Equal(p, id, mid(m[0]))
	return m[headerLen:]
}

// requireViolation checks that the victim has dropped the link, and says why.
func (p *puppet) requireViolation(what string) {
	p.Helper()
	synctest.Wait()
	p.victim.mu.Lock()
	err := p.victim.ending.err // what the first call to look is told
	p.victim.mu.Unlock()
	var violation *ProtocolError
	require.ErrorAs(p, err, &violation)
	require.Contains(p, violation.What, what)
	synctest.Wait()
	require.True(p, p.pair.Closed(1), "the link is given back without a Close")
}

func be32(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }

func TestBadMessages(t *testing.T) {
	spoil := func(at int, value byte) func(*puppet) {
		return func(p *puppet) {
			m := p.message(midData, []byte("x"))
			m[at] = value
			p.sendRaw(m)
		}
	}
	for _, c := range []struct {
		what string
		act  func(*puppet)
	}{
		{"message ID", spoil(0, 0x40)},
		{"message ID", spoil(0, byte(midHello))},
		{"length field", spoil(7, 16)},
		{"length field", spoil(4, 0xff)},
		{"sequence number", spoil(11, 2)},
		{"sequence number", spoil(11, 0)},
		{"acknowledged", spoil(15, 1)},
		{"acknowledged", spoil(12, 0xff)},
		{"credit", func(p *puppet) {
			for range 4 {
				p.send(midData, []byte("x"))
			}
		}},
		{"after DisConn", func(p *puppet) { p.send(midDisConn, nil); p.send(midData, []byte("x")) }},
		{"count of DisConn", func(p *puppet) { p.send(midDisConn, nil); p.send(midDisConn, nil) }},
		{"ChRcvBuf length", func(p *puppet) { p.send(midChRcvBuf, []byte{1}) }},
		{"ChRcvBufAck", func(p *puppet) { p.send(midChRcvBufAck, be32(1<<20)) }},
		{"ChRcvBuf messages", func(p *puppet) { p.send(midChRcvBuf, be32(4096)); p.send(midChRcvBuf, be32(4096)) }},
	} {
		against(t, scene{link: links["growing"]}, func(p *puppet) {
			c.act(p)
			p.requireViolation(c.what)
		})
	}
}

func TestTruncatedMessages(t *testing.T) {
	for n := range headerLen + 4 {
		against(t, scene{link: links["growing"]}, func(p *puppet) {
			p.sendRaw(p.message(midChRcvBuf, be32(4096))[:n])
			p.requireViolation("length")
			require.ErrorIs(p, readError(p.victim), syscall.EPROTO)
		})
	}
}

func TestGoldenMessages(t *testing.T) {
	against(t, scene{link: links["remote"]}, func(p *puppet) {
		p.send(midData, []byte("?"))
		_, err := p.victim.Write([]byte("hi"))
		require.NoError(p, err)
		require.NoError(p, p.victim.CloseWrite())
		require.NoError(p, p.victim.Close())
		p.listen()
		require.Equal(p, [][]byte{
			unhex("ff 00 0005 00000012 00000001 00000001 6869"),
			unhex("02 00 0005 00000010 00000002 00000001"),
			unhex("03 00 0005 00000010 00000003 00000001"),
		}, p.inbox)
	})
}

func TestGrowthIsAcknowledgedOnceSmallBuffersAreUsedUp(t *testing.T) {
	against(t, scene{link: links["growing"]}, func(p *puppet) {
		p.send(midChRcvBuf, be32(4096))
		for range link.MinBuffers - 1 {
			p.listen()
			require.Empty(p, p.inbox)
			p.send(midData, nil)
		}
		require.Equal(p, be32(4096), p.expect(midChRcvBufAck))
	})
}

// The steps of a script. Each takes the bytes after it that it needs.
const (
	stepMessage = iota // ID, length, body
	stepSpoiled        // offset, value, and then the same
	stepRead           // size/16
	stepWrite          // size/16
	stepSleep          // milliseconds
	stepShut           // which way
	steps
)

// runScript plays a hostile peer and an ordinary application. Whatever the peer
// says, calls end in time with a socket's errors and the link is not misused.
func runScript(t *testing.T, s scene, script []byte) {
	take := func(n int) []byte {
		b := make([]byte, n)
		script = script[copy(b, script):]
		return b
	}
	against(t, s, func(p *puppet) {
		c := p.victim
		call := func(size int, f func([]byte) (int, error), busy chan struct{}) {
			select {
			case busy <- struct{}{}:
			default:
				return
			}
			_ = c.SetDeadline(time.Now().Add(100 * time.Millisecond))
			go func() {
				n, err := f(make([]byte, size))
				_, isErrno := errors.AsType[syscall.Errno](err)
				if n < 0 || n > size || err != nil && !isErrno && !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrDeadlineExceeded) {
					p.Errorf("a call on %d bytes gave %d, %v", size, n, err)
				}
				<-busy
			}()
			synctest.Wait()
		}
		reading, writing := make(chan struct{}, 1), make(chan struct{}, 1)
		for len(script) > 0 {
			switch step := take(1)[0] % steps; step {
			case stepMessage, stepSpoiled:
				spoil := take(2 * int(step))
				m := p.message(mid(take(1)[0]), take(int(take(1)[0])%(link.MinRoom-headerLen+1)))
				if step == stepSpoiled {
					m[int(spoil[0])%len(m)] = spoil[1]
				}
				m[2], m[3] = 0, min(m[3], puppetBufs) // an overrun would be the puppet's own fault
				p.sendRaw(m)
			case stepRead:
				call(16*int(take(1)[0]), c.Read, reading)
			case stepWrite:
				call(16*int(take(1)[0]), c.Write, writing)
			case stepSleep:
				time.Sleep(time.Duration(take(1)[0]) * time.Millisecond)
			case stepShut:
				_ = []func() error{c.CloseRead, c.CloseWrite}[take(1)[0]%2]()
			}
		}
		settleDown()
		require.Zero(p, len(reading)+len(writing), "a call outlived its deadline")
		require.LessOrEqual(p, c.Counters().MemoryHeld, int64(defaultReadBuffer))
		require.NoError(p, p.pair.Faults())
	})
}

func say(id mid, body ...byte) []byte {
	return append([]byte{stepMessage, byte(id), byte(len(body))}, body...)
}

func FuzzHostilePeer(f *testing.F) {
	data := say(midData, 1, 2, 3)
	f.Add(slices.Concat(data, []byte{stepRead, 1, stepWrite, 40}, say(midData), say(midDisConn), []byte{stepRead, 1}))
	f.Add(slices.Concat(data, data, data, []byte{stepSleep, 5}, data, data, data, data, say(midAbortConn)))
	f.Add(slices.Concat([]byte{stepSpoiled, 3, 0}, data[1:], []byte{stepWrite, 200, stepSleep, 200, stepShut, 1}))
	f.Add(slices.Concat([]byte{stepShut, 0, stepShut, 1}, data))
	f.Add(slices.Concat(say(midChRcvBuf, 0xff, 0xff, 0xff, 0xff), slices.Repeat(say(midData), 12)))
	f.Add(slices.Concat([]byte{stepWrite, 255}, say(midData), say(midData), say(midChRcvBufAck, 0, 0, 0, 0)))
	for _, script := range directScripts() {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		runScript(t, scene{link: links["plain"]}, script)
		// The puppet's buffers do not grow, so it must be able to take any size.
		for _, mode := range []config.ZeroCopy{config.ZeroCopyOff, config.ZeroCopyRead, config.ZeroCopyWrite} {
			s := directScene(mode)
			s.link.RecvSize, s.link.GrowTo = 4096+headerLen, 8192
			runScript(t, s, script)
		}
	})
}
