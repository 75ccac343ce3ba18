package sdp

import (
	"bytes"
	"context"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
)

type outcome struct {
	n   int
	err error
}

// start runs a call of the victim's until it blocks.
func start(call func([]byte) (int, error), b []byte) <-chan outcome {
	done := make(chan outcome, 1)
	go func() {
		n, err := call(b)
		done <- outcome{n, err}
	}()
	synctest.Wait()
	return done
}

func spanBytes(s link.Span, tail ...byte) []byte {
	b := make([]byte, srcAvailLen)
	putSpan(b, s)
	return append(b, tail...)
}

var pipelined = []byte{modePipelined, 0, 0, 0}

// The victim's buffers. The offered one has a head of 6 bytes.
const offerSize = 4096

func offered() []byte { return stream[alignment-6:][:6+offerSize] }

// offering has the victim, in read mode, open an offer.
func (p *puppet) offering() (link.Span, <-chan outcome) {
	done := start(p.victim.Write, offered())
	span, err := parseSpan(p.expect(midSrcAvail))
	require.NoError(p, err)
	return span.After(6), done
}

// sinking has the victim open b to the puppet.
func (p *puppet) sinking(b []byte) (link.Span, <-chan outcome) {
	p.send(midModeChange, pipelined)
	p.send(midSrcAvail, spanBytes(link.Span{Len: len(b)}))
	done := start(p.victim.Read, b)
	span, err := parseSpan(p.expect(midSinkAvail))
	require.NoError(p, err)
	return span, done
}

func (p *puppet) sendRevoking(id mid, body []byte, key link.Key) {
	m := p.message(id, body)
	p.link.(link.Direct).CommitRevoking(copy(p.link.Reserve(len(m)), m), key)
	synctest.Wait()
}

// move has the puppet's device use a key of the victim's.
func (p *puppet) move(b []byte, use link.Use, s link.Span) {
	r, err := p.link.(link.Direct).Register(context.Background(), b, use)
	require.NoError(p, err)
	r.Move(0, s)
	synctest.Wait()
	r.Release(false)
}

func TestGoldenReadMode(t *testing.T) {
	against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
		done := start(p.victim.Write, offered())
		require.Equal(p, slices.Concat(unhex("00001006 00000001 00000000fffffffa"), offered()[:6]), p.expect(midSrcAvail))
		got := make([]byte, 1000)
		p.move(got, link.Pull, link.Span{Key: 1, Addr: 1 << 32, Len: 1000})
		require.Equal(p, offered()[6:1006], got)
		p.send(midRdmaRdCompl, unhex("000003e8"))
		require.NoError(p, p.victim.SetWriteDeadline(time.Now()))
		require.Empty(p, p.expect(midSrcAvailCancel))
		p.send(midSendSm, nil)
		require.Equal(p, outcome{1006, os.ErrDeadlineExceeded}, <-done)
	})
}

func TestGoldenWriteMode(t *testing.T) {
	against(t, directScene(config.ZeroCopyWrite), func(p *puppet) {
		start(p.victim.Write, offered())
		require.Equal(p, unhex("20000000"), p.expect(midModeChange))
		require.Equal(p, offered()[:6], p.expect(midData))
		require.Equal(p, unhex("00001000 00000000 0000000000000000"), p.expect(midSrcAvail))

		p.send(midModeChange, pipelined)
		p.send(midSrcAvail, spanBytes(link.Span{Len: 0x800}))
		done := start(p.victim.Read, make([]byte, offerSize))
		require.Equal(p, unhex("00000800 00000001 0000000100000000 00000000"), p.expect(midSinkAvail))
		require.NoError(p, p.victim.SetReadDeadline(time.Now()))
		require.Empty(p, p.expect(midSinkAvailCancel))
		p.send(midSinkCancelAck, nil)
		require.Equal(p, outcome{0, os.ErrDeadlineExceeded}, <-done)
		time.Sleep(forcedPatience)
		require.Empty(p, p.expect(midSendSm))
	})
}

func TestPeerThatIgnoresACancelIsReset(t *testing.T) {
	for name, begin := range map[string]func(*puppet) (link.Span, <-chan outcome){
		"Write": (*puppet).offering,
		"Read":  func(p *puppet) (link.Span, <-chan outcome) { return p.sinking(make([]byte, offerSize)) },
	} {
		t.Run(name+" past its deadline", func(t *testing.T) {
			against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
				_, done := begin(p)
				time.Sleep(forever)
				require.Empty(p, done, "a peer that is only slow is waited for")
				began := time.Now()
				require.NoError(p, p.victim.SetDeadline(began))
				require.ErrorIs(p, (<-done).err, os.ErrDeadlineExceeded)
				require.Equal(p, cancelWait, time.Since(began))
				require.NoError(p, p.victim.SetDeadline(time.Time{}))
				require.ErrorIs(p, readError(p.victim), syscall.ECONNRESET)
				synctest.Wait()
				require.True(p, p.pair.Closed(1))
				require.NoError(p, p.pair.Faults())
			})
		})
		t.Run(name+" at Close", func(t *testing.T) {
			against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
				_, done := begin(p)
				began := time.Now()
				require.NoError(p, p.victim.Close())
				require.Equal(p, closeLinger, time.Since(began))
				require.ErrorIs(p, (<-done).err, net.ErrClosed)
				require.Equal(p, closeWait, time.Since(began))
				require.NoError(p, p.pair.Faults())
			})
		})
	}
}

func TestCancelIsAnsweredDuringARegistration(t *testing.T) {
	s := directScene(config.ZeroCopyRead)
	s.link.RegisterTime = time.Minute
	against(t, s, func(p *puppet) {
		p.send(midModeChange, pipelined)
		p.send(midSrcAvail, spanBytes(link.Span{Len: offerSize}))
		done := start(p.victim.Read, make([]byte, offerSize))
		p.send(midSrcAvailCancel, nil)
		require.Empty(p, p.expect(midSendSm))
		p.send(midData, []byte("x"))
		require.Equal(p, outcome{1, nil}, <-done)
	})
}

// A Read can come upon a bad message before the link's notification does.
func TestShortReadChecksWhatZeroCopyForbids(t *testing.T) {
	for _, what := range []string{"behind an open", "revoked key"} {
		against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
			span, _ := p.offering()
			id, body, commit := midData, []byte("a"), func(n int) { p.link.(link.Direct).CommitRevoking(n, span.Key) }
			if what == "behind an open" {
				id, body, commit = midSrcAvail, spanBytes(link.Span{Key: 9, Len: 100}, 'a'), func(n int) { p.link.Commit(n, false) }
			}
			good, bad, b := p.message(id, body), p.message(midData, []byte("x")), make([]byte, 10)

			p.victim.mu.Lock()
			p.link.Commit(copy(p.link.Reserve(len(good)), good), false)
			commit(copy(p.link.Reserve(len(bad)), bad))
			n, _ := p.victim.read(b)
			p.victim.mu.Unlock()
			require.Equal(p, "a", string(b[:n]))
			p.requireViolation(what)
		})
	}
}

func TestKeyDiesWithItsTransfer(t *testing.T) {
	for _, revoking := range []bool{false, true} {
		answer := func(p *puppet, id mid, key link.Key) {
			if revoking {
				p.sendRevoking(id, be32(offerSize), key)
			} else {
				p.send(id, be32(offerSize))
			}
		}
		against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
			span, done := p.offering()
			answer(p, midRdmaRdCompl, span.Key)
			require.Equal(p, outcome{6 + offerSize, nil}, <-done)
			require.Zero(p, p.pair.AccessErrors())
			p.move(make([]byte, offerSize), link.Pull, span)
			require.Equal(p, 1, p.pair.AccessErrors())
		})
		against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
			span, done := p.sinking(make([]byte, offerSize))
			answer(p, midRdmaWrCompl, span.Key)
			require.Equal(p, outcome{offerSize, nil}, <-done)
			require.Zero(p, p.pair.AccessErrors())
			p.move(make([]byte, offerSize), link.Push, span)
			require.Equal(p, 1, p.pair.AccessErrors())
		})
	}
}

// An echo server would otherwise send the peer what its buffer held before.
func TestWriteThatIsOnlyClaimedGivesZeros(t *testing.T) {
	against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
		b := bytes.Clone(stream[:offerSize])
		_, done := p.sinking(b)
		p.send(midRdmaWrCompl, be32(offerSize))
		require.Equal(p, outcome{offerSize, nil}, <-done)
		require.Equal(p, make([]byte, offerSize), b)
	})
}

func TestBadZeroCopyMessages(t *testing.T) {
	offer := func(p *puppet) { p.send(midSrcAvail, spanBytes(link.Span{Key: 9, Len: 100}, 1)) }
	sinkAvail := func(n int) []byte { return spanBytes(link.Span{Key: 9, Len: n}, 0, 0, 0, 0) }
	sink := func(p *puppet) link.Span {
		span, _ := p.sinking(make([]byte, offerSize))
		return span
	}
	const read, write = config.ZeroCopyRead, config.ZeroCopyWrite
	for _, c := range []struct {
		what string
		mode config.ZeroCopy
		act  func(*puppet)
	}{
		{"message ID", config.ZeroCopyOff, offer},
		{"unexpected SrcAvail", read, func(p *puppet) { offer(p); offer(p) }},
		{"unexpected SrcAvail", read, func(p *puppet) { p.send(midDisConn, nil); offer(p) }},
		{"behind an open", read, func(p *puppet) { offer(p); p.send(midData, []byte("x")) }},
		{"behind an open", read, func(p *puppet) { offer(p); p.send(midDisConn, nil) }},
		{"unexpected ModeChange", read, func(p *puppet) { offer(p); p.send(midModeChange, pipelined) }},
		{"ModeChange's mode", read, func(p *puppet) { p.send(midModeChange, be32(0x90<<24)) }},
		{"inline length", read, func(p *puppet) { p.send(midSrcAvail, spanBytes(link.Span{Len: 9})) }},
		{"inline length", read, func(p *puppet) { p.send(midSrcAvail, spanBytes(link.Span{Len: 1}, 1)) }},
		{"inline length", read, func(p *puppet) { p.send(midModeChange, pipelined); offer(p) }},
		{"advertised length", read, func(p *puppet) { p.send(midSrcAvail, spanBytes(link.Span{Len: maxSpan + 1}, 1)) }},
		{"unexpected SendSm", read, func(p *puppet) { p.send(midSendSm, nil) }},
		{"unexpected RdmaRdCompl", read, func(p *puppet) { p.send(midRdmaRdCompl, be32(1)) }},
		{"unexpected RdmaRdCompl", write, func(p *puppet) { start(p.victim.Write, offered()); p.send(midRdmaRdCompl, be32(1)) }},
		{"RdmaRdCompl's count", read, func(p *puppet) { p.offering(); p.send(midRdmaRdCompl, be32(offerSize+1)) }},
		{"unexpected RdmaWrCompl", read, func(p *puppet) { p.send(midRdmaWrCompl, be32(1)) }},
		{"RdmaWrCompl's count", read, func(p *puppet) { sink(p); p.send(midRdmaWrCompl, be32(offerSize+1)) }},
		{"unexpected SinkAvail", write, func(p *puppet) { p.send(midSinkAvail, sinkAvail(1)) }},
		{"unexpected SinkAvail", read, func(p *puppet) { p.offering(); p.send(midSinkAvail, sinkAvail(1)) }},
		{"SinkAvail's length", write, func(p *puppet) { start(p.victim.Write, offered()); p.send(midSinkAvail, sinkAvail(offerSize+1)) }},
		{"revoked key", read, func(p *puppet) { s, _ := p.offering(); p.sendRevoking(midData, nil, s.Key) }},
		{"revoked key", read, func(p *puppet) { s, _ := p.offering(); p.sendRevoking(midRdmaRdCompl, be32(1), s.Key) }},
		{"revoked key", read, func(p *puppet) { p.offering(); p.sendRevoking(midSendSm, nil, sink(p).Key) }},
	} {
		against(t, directScene(c.mode), func(p *puppet) {
			c.act(p)
			p.requireViolation(c.what)
			require.NoError(p, p.pair.Faults())
		})
	}
}

func TestZeroCopyMessagesOfTheWrongLength(t *testing.T) {
	for id := range 256 {
		size, ours := directBodyLen(mid(id))
		for n := 0; ours && n <= size+1; n++ {
			if n < size || n > size && mid(id) != midSrcAvail {
				against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
					p.send(mid(id), make([]byte, n))
					p.requireViolation("length of a zero-copy message")
				})
			}
		}
	}
}

func TestBadKeyIsAnErrorAndNotEOF(t *testing.T) {
	against(t, directScene(config.ZeroCopyRead), func(p *puppet) {
		p.send(midSrcAvail, spanBytes(link.Span{Key: 9, Len: offerSize}, 1))
		b := make([]byte, offerSize)
		require.Equal(p, outcome{1, nil}, <-start(p.victim.Read, b))
		require.ErrorIs(p, (<-start(p.victim.Read, b)).err, syscall.ECONNRESET)
	})
}

// directScripts are seeds for FuzzHostilePeer.
func directScripts() [][]byte {
	write, read := []byte{stepWrite, 200}, []byte{stepRead, 200}
	big := link.Span{Key: 1, Addr: 1 << 32, Len: 3000}
	offerToPush := slices.Concat(say(midModeChange, pipelined...), say(midSrcAvail, spanBytes(big)...), read)
	return [][]byte{
		slices.Concat(write, say(midRdmaRdCompl, be32(100)...), say(midSendSm)),
		slices.Concat(write, []byte{stepShut, 1}, say(midSendSm), say(midDisConn)),
		slices.Concat(write, say(midSinkAvail, spanBytes(link.Span{Key: 1, Len: 600}, 0, 0, 0, 0)...), say(midSinkAvailCancel)),
		slices.Concat(write, say(midSrcAvail, spanBytes(big, 1)...), read, read, say(midSrcAvailCancel)),
		slices.Concat(offerToPush, say(midRdmaWrCompl, be32(1000)...), read, say(midSrcAvailCancel), say(midData, 1)),
		slices.Concat(offerToPush, []byte{stepSleep, 150}, say(midSinkCancelAck), []byte{stepSleep, 20}),
	}
}
