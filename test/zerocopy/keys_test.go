//go:build linux

package zerocopy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
	"github.com/sdpnet/sdpnet/sdp"
)

const (
	sendSm         = 0x04
	rdmaWrCompl    = 0x05
	rdmaRdCompl    = 0x06
	modeChange     = 0x07
	srcAvailCancel = 0x08
	sinkAvail      = 0xfd
	srcAvail       = 0xfe
)

var be = binary.BigEndian

// rogue is a peer on a real queue pair that follows the protocol only as far as
// the test tells it to.
type rogue struct {
	*testing.T
	link           *rdma.Link
	victim         *sdp.Conn
	sent, received uint32
}

func (*rogue) Notify() {}

func newRogue(t *testing.T, mode config.ZeroCopy) *rogue {
	cfg := &config.Config{ZeroCopy: mode}
	host := netip.MustParseAddr(testenv.Host(t, "rdma"))
	requests := make(chan *rdmacm.Request, 1)
	listener, err := rdmacm.Listen(netip.AddrPortFrom(host, 0), rdmacm.ListenOptions{Config: cfg, Handle: func(r *rdmacm.Request) { requests <- r }})
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()

	ep, err := rdmacm.Bind(netip.AddrPortFrom(host, 0), cfg)
	require.NoError(t, err)
	require.NoError(t, ep.Resolve(t.Context(), listener.Addr()))
	r := &rogue{T: t}
	r.link, err = rdma.NewLink(t.Context(), ep, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { r.link.Close(link.Abandon) })
	dialing := testnet.Go(func() error {
		_, err := r.link.Connect(t.Context(), nil)
		return err
	})
	l, err := rdma.NewLink(t.Context(), (<-requests).Endpoint, cfg)
	require.NoError(t, err)
	require.NoError(t, l.Accept(nil))
	require.NoError(t, dialing.Wait(t))
	r.victim = sdp.Open(l, sdp.NewHello(l, cfg), sdp.NewHello(r.link, cfg), cfg)
	t.Cleanup(r.victim.Abort)
	r.link.Start(r)
	return r
}

func (r *rogue) await(done func() bool) {
	r.Helper()
	for start := time.Now(); !done(); time.Sleep(time.Millisecond) {
		require.Less(r, time.Since(start), testenv.Patience())
	}
}

// send sends a message, which revokes a key unless that is zero.
func (r *rogue) send(id byte, revoke link.Key, body ...byte) {
	r.sent++
	m := be.AppendUint32([]byte{id, 0, 0, 20}, uint32(16+len(body)))
	m = append(be.AppendUint32(be.AppendUint32(m, r.sent), r.received), body...)
	if n := copy(r.link.Reserve(len(m)), m); revoke != 0 {
		r.link.CommitRevoking(n, revoke)
	} else {
		r.link.Commit(n, false)
	}
}

// next skips to the victim's next message of one of some kinds, or to the end.
func (r *rogue) next(ids ...byte) (id byte, body []byte, err error) {
	r.await(func() bool {
		var m []byte
		if m, err = r.link.Next(); m == nil {
			return err != nil
		}
		defer r.link.Release(1)
		r.received, id, body = be.Uint32(m[8:]), m[0], slices.Clone(m[16:])
		return slices.Contains(ids, id)
	})
	return id, body, err
}

func (r *rogue) expect(id byte) []byte {
	_, body, err := r.next(id)
	require.NoError(r, err)
	return body
}

const maxOffers = 200

// offer returns the victim's SinkAvail, or the end. It repeats a SrcAvail that
// is declined, since on a busy machine the victim's Read may be late.
func (r *rogue) offer(body ...byte) ([]byte, error) {
	for range maxOffers {
		r.send(srcAvail, 0, body...)
		if id, answer, err := r.next(sinkAvail, sendSm); id != sendSm || err != nil {
			return answer, err
		}
		time.Sleep(50 * time.Millisecond)
	}
	return nil, errors.New("every offer was declined")
}

func parseSpan(b []byte) link.Span {
	return link.Span{Len: int(be.Uint32(b)), Key: link.Key(be.Uint32(b[4:])), Addr: be.Uint64(b[8:])}
}

// touch has the rogue's device read s into b, or write b to it.
func (r *rogue) touch(use link.Use, s link.Span, b []byte) (err error) {
	region, err := r.link.Register(r.Context(), b[:s.Len], use)
	require.NoError(r, err)
	defer region.Release(false)
	require.Equal(r, s.Len, region.Move(0, s))
	r.await(func() bool {
		var m []byte
		if m, err = r.link.Next(); m != nil {
			r.link.Release(1)
		}
		return err != nil || !region.Busy()
	})
	return err
}

// A grant is a buffer that the victim has opened to the rogue, inside a larger
// one that is registered as a whole.
type grant struct {
	span   link.Span
	use    link.Use // what the rogue may do
	call   *testnet.Call
	around []byte
}

const grantSize = 64 << 10

func (r *rogue) offered() grant {
	g := grant{use: link.Pull, around: scramble(newBuffer(r.T, 2*grantSize))}
	g.call = testnet.Go(func() error {
		_, err := r.victim.Write(g.around[1000:][:grantSize])
		return err
	})
	body := r.expect(srcAvail)
	g.span = parseSpan(body).After(len(body) - 16)
	require.Zero(r, g.span.Addr%maxHead, "the head travels inline")
	return g
}

func (r *rogue) invited() grant {
	g := grant{use: link.Push, around: scramble(newBuffer(r.T, 2*grantSize))}
	g.call = testnet.Go(func() error {
		_, err := r.victim.Read(g.around[1000:][:grantSize])
		return err
	})
	r.send(modeChange, 0, 0x20, 0, 0, 0)
	body, err := r.offer(append(be.AppendUint32(nil, grantSize), make([]byte, 12)...)...)
	require.NoError(r, err)
	g.span = parseSpan(body)
	return g
}

// finish ends the transfer as an honest peer would.
func (r *rogue) finish(g grant, revoke link.Key) {
	id := map[link.Use]byte{link.Pull: rdmaRdCompl, link.Push: rdmaWrCompl}[g.use]
	r.send(id, revoke, be.AppendUint32(nil, uint32(g.span.Len))...)
	require.NoError(r, g.call.Wait(r))
}

func TestRDMAKeyOpensOnlyItsTransfer(t *testing.T) {
	misuses := map[string]func(r *rogue, g *grant, windows bool){
		"one byte after":             func(_ *rogue, g *grant, _ bool) { g.span = g.span.After(g.span.Len); g.span.Len = 1 },
		"one byte more":              func(_ *rogue, g *grant, _ bool) { g.span = g.span.After(g.span.Len - 1); g.span.Len = 2 },
		"one byte before":            func(_ *rogue, g *grant, _ bool) { g.span = g.span.After(-1); g.span.Len = 1 },
		"the other way":              func(_ *rogue, g *grant, _ bool) { g.use = link.Pull + link.Push - g.use },
		"after the owner revoked it": func(r *rogue, g *grant, _ bool) { r.finish(*g, 0) },
		"after the peer revoked it": func(r *rogue, g *grant, windows bool) {
			r.finish(*g, map[bool]link.Key{true: g.span.Key}[windows])
		},
	}
	withAndWithoutWindows(t, func(t *testing.T, windows bool) {
		for kind, open := range map[string]func(*rogue) grant{"SrcAvail": (*rogue).offered, "SinkAvail": (*rogue).invited} {
			for name, misuse := range misuses {
				t.Run(kind+" "+name, func(t *testing.T) {
					// The victim's disconnect may overtake the device's own report.
					for range 50 {
						r := newRogue(t, config.ZeroCopyRead)
						g, mine := open(r), make([]byte, grantSize)
						require.NoError(t, r.touch(g.use, g.span, mine), "the key opens what was offered")
						misuse(r, &g, windows)
						before, canary := bytes.Clone(g.around), bytes.Repeat([]byte{0xa5}, grantSize)
						copy(mine, canary)
						err := r.touch(g.use, g.span, mine)
						require.ErrorIs(t, err, syscall.ECONNRESET)
						require.True(t, bytes.Equal(before, g.around) && bytes.Equal(canary, mine), "bytes moved")

						// The error reaches the victim too.
						_ = g.call.Wait(t)
						require.ErrorIs(t, testnet.Do(t, func() error {
							_, err := r.victim.Read(mine)
							return err
						}), syscall.ECONNRESET)
						if strings.Contains(err.Error(), "remote access error") {
							return
						}
					}
					t.Fatal("the device never reported an access error")
				})
			}
		}
	})
}

func TestRDMACancelRevokesTheKey(t *testing.T) {
	withAndWithoutWindows(t, func(t *testing.T, _ bool) {
		for name, answers := range map[string]bool{"answered": true, "ignored": false} {
			t.Run(name, func(t *testing.T) {
				r := newRogue(t, config.ZeroCopyRead)
				g := r.offered()
				require.NoError(t, r.victim.SetWriteDeadline(time.Now()))
				r.expect(srcAvailCancel)
				if answers {
					r.send(sendSm, 0)
				}
				require.ErrorIs(t, g.call.Wait(t), os.ErrDeadlineExceeded)

				require.NoError(t, r.victim.SetWriteDeadline(time.Time{}))
				_, err := r.victim.Write([]byte("x"))
				require.Equal(t, !answers, errors.Is(err, syscall.ECONNRESET), "%v", err)
				if answers {
					require.Error(t, r.touch(link.Pull, g.span, make([]byte, grantSize)))
					return
				}
				_, _, err = r.next()
				require.ErrorIs(t, err, syscall.ECONNRESET)
			})
		}
	})
}

func TestRDMARevokingTheWrongKeyIsAViolation(t *testing.T) {
	r := newRogue(t, config.ZeroCopyRead)
	g := r.offered()
	r.send(rdmaRdCompl, g.span.Key, 0, 0, 0, 1)
	require.ErrorIs(t, g.call.Wait(t), syscall.EPROTO)
}

// The victim's own read fails, and must not pass for data or for the end.
func TestRDMAOfferWithABadKey(t *testing.T) {
	r := newRogue(t, config.ZeroCopyRead)
	b := newBuffer(t, grantSize)
	reading := testnet.Go(func() error {
		for total := 0; total <= maxOffers; {
			n, err := r.victim.Read(b)
			if total += n; err != nil {
				return err
			}
		}
		return errors.New("bytes came from nowhere")
	})
	_, err := r.offer(slices.Concat(be.AppendUint32(nil, grantSize), bytes.Repeat([]byte{0x7f}, 12), []byte{1})...)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.ErrorIs(t, reading.Wait(t), syscall.ECONNRESET)
}

// The victim's own write fails.
func TestRDMASinkAvailWithABadKey(t *testing.T) {
	r := newRogue(t, config.ZeroCopyWrite)
	b := newBuffer(t, 2*grantSize)
	writing := testnet.Go(func() error {
		_, err := r.victim.Write(b)
		return err
	})
	r.expect(srcAvail)
	r.send(sinkAvail, 0, slices.Concat(be.AppendUint32(nil, grantSize), bytes.Repeat([]byte{0x7f}, 12), make([]byte, 4))...)
	require.ErrorIs(t, writing.Wait(t), syscall.ECONNRESET)
	_, _, err := r.next()
	require.ErrorIs(t, err, syscall.ECONNRESET)
}
