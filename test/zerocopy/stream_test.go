//go:build linux

package zerocopy

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestRDMASizesAndAlignments(t *testing.T) {
	// The last is more than one transfer, and than Soft-RoCE's largest message.
	sizes := []int{32 << 10, 100_001, 5<<20 + 3, maxRegion + 1<<20}
	from, to := make([]byte, sizes[3]+4096), make([]byte, sizes[3]+4096)
	inEveryMode(t, func(p *pair) {
		for _, n := range sizes {
			p.moveUncopied(scramble(from[rand.IntN(4096):][:n]), to[rand.IntN(4096):][:n])
		}
	})
}

// Window keys have 8 bits that vary.
func TestRDMAMoreTransfersThanKeys(t *testing.T) {
	for _, mode := range []sdpnet.ZeroCopyMode{sdpnet.ZeroCopyRead, sdpnet.ZeroCopyWrite} {
		p := connect(t, sdpnet.Options{ZeroCopy: mode, ZeroCopyThreshold: 4096})
		from, to := newBuffer(t, 4096), newBuffer(t, 4096)
		for range 270 {
			p.moveUncopied(scramble(from), to)
		}
	}
}

func TestRDMAOffCopies(t *testing.T) {
	p := connect(t, sdpnet.Options{ZeroCopy: sdpnet.ZeroCopyOff, ZeroCopyThreshold: 1})
	require.Zero(t, p.move(scramble(newBuffer(t, 1<<20)), newBuffer(t, 1<<20)))
}

func TestRDMAAutoKnowsASoftwareDevice(t *testing.T) {
	from, to := scramble(newBuffer(t, 1<<20)), newBuffer(t, 1<<20)
	if p := connect(t, sdpnet.Options{}); testenv.Slow() {
		require.Zero(t, p.move(from, to))
	}
	connect(t, sdpnet.Options{ZeroCopyThreshold: 1 << 20}).moveUncopied(from, to)
}

// The writer's mode decides. On Soft-RoCE, an end in auto mode has no windows.
func TestRDMAEndsInDifferentModes(t *testing.T) {
	const auto, read, write = sdpnet.ZeroCopyAuto, sdpnet.ZeroCopyRead, sdpnet.ZeroCopyWrite
	for _, modes := range [][2]sdpnet.ZeroCopyMode{{read, write}, {read, auto}, {write, auto}} {
		p := connectUnlike(t, sdpnet.Options{ZeroCopy: modes[0]}, sdpnet.Options{ZeroCopy: modes[1], ZeroCopyThreshold: size})
		for range 2 {
			p.moveUncopied(scramble(make([]byte, size)), make([]byte, size))
			p.a, p.b = p.b, p.a
		}
	}
}

func TestRDMASharedReceiveQueue(t *testing.T) {
	for _, mode := range []sdpnet.ZeroCopyMode{sdpnet.ZeroCopyRead, sdpnet.ZeroCopyWrite} {
		p := connect(t, sdpnet.Options{ZeroCopy: mode, SharedReceiveQueue: true})
		p.moveUncopied(scramble(make([]byte, 1<<20)), make([]byte, 1<<20))
	}
}

// Copied and uncopied writes mix in both directions, while deadlines cancel
// calls at random and the collector runs.
func TestRDMAOrderAndExactCounts(t *testing.T) {
	const total = 4 << 20
	call := func(set func(time.Time) error, f func([]byte) (int, error), b []byte) (int, error) {
		var deadline time.Time
		if rand.IntN(3) == 0 {
			deadline = time.Now().Add(rand.N(testenv.Scale(200*time.Microsecond, 10*time.Millisecond)))
		}
		_ = set(deadline)
		n, err := f(b)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = nil
		}
		return n, err
	}
	size := func() int { return 1 + rand.IntN([]int{100, 100 << 10, 400 << 10}[rand.IntN(3)]) }
	inEveryMode(t, func(p *pair) {
		var calls []*testnet.Call
		for _, ends := range [][2]net.Conn{{p.a, p.b}, {p.b, p.a}} {
			from, to, data := ends[0], ends[1], scramble(make([]byte, total))
			calls = append(calls, testnet.Go(func() error {
				for rest := data; len(rest) > 0; {
					b := bytes.Clone(rest[:min(size(), len(rest))])
					n, err := call(from.SetWriteDeadline, from.Write, b)
					if err != nil {
						return err
					}
					clear(b)
					rest = rest[n:]
				}
				return from.(sdpnet.Conn).CloseWrite()
			}), testnet.Go(func() error {
				for rest := data; ; {
					b := make([]byte, size())
					n, err := call(to.SetReadDeadline, to.Read, b)
					if !bytes.HasPrefix(rest, b[:n]) {
						return testnet.ErrCorrupt
					}
					if rest = rest[n:]; err != nil {
						if len(rest) == 0 && errors.Is(err, io.EOF) {
							return nil
						}
						return err
					}
				}
			}))
		}
		runtime.GC()
		for _, c := range calls {
			require.NoError(p, c.Wait(p))
		}
		require.Positive(p, sdpnet.InfoOf(p.a).Counters.BytesNotCopied)
	})
}

func TestRDMABothEndsWriteFirst(t *testing.T) {
	data := scramble(make([]byte, 2<<20))
	inEveryMode(t, func(p *pair) {
		write := func(c net.Conn) *testnet.Call {
			return testnet.Go(func() error {
				_, err := c.Write(data)
				return err
			})
		}
		for _, c := range []*testnet.Call{write(p.a), write(p.b)} {
			require.NoError(p, c.Wait(p))
		}
		for _, c := range []net.Conn{p.a, p.b} {
			got := make([]byte, len(data))
			_, err := io.ReadFull(c, got)
			require.NoError(p, err)
			require.True(p, bytes.Equal(data, got))
		}
	})
}

// Whichever end closes in the middle, both calls end, and no buffer changes afterwards.
func TestRDMACloseDuringATransfer(t *testing.T) {
	data := scramble(make([]byte, 12<<20))
	for _, closer := range []string{"writer", "reader"} {
		t.Run(closer, func(t *testing.T) {
			inEveryMode(t, func(p *pair) {
				got := make([]byte, len(data))
				var sent, received int
				var readErr error
				reading := testnet.Go(func() error {
					for n := 0; readErr == nil && received < len(got); received += n {
						n, readErr = p.b.Read(got[received:])
					}
					return nil
				})
				writing := testnet.Go(func() (err error) {
					sent, err = p.a.Write(data)
					return err
				})
				for sdpnet.InfoOf(p.b).Counters.MessagesReceived < 2 {
					time.Sleep(time.Millisecond)
				}
				time.Sleep(rand.N(testenv.Scale(time.Millisecond, 100*time.Millisecond)))
				require.NoError(p, map[string]net.Conn{"writer": p.a, "reader": p.b}[closer].Close())
				require.NoError(p, reading.Wait(p))
				require.True(p, bytes.Equal(data[:received], got[:received]))
				clear(got)
				if err := writing.Wait(p); err == nil {
					require.Equal(p, len(data), sent)
				}
				if errors.Is(readErr, io.EOF) {
					require.Equal(p, sent, received)
				}
				time.Sleep(20 * time.Millisecond)
				require.Equal(p, len(got), bytes.Count(got, []byte{0}))
			})
		})
	}
}

// ReadFrom and WriteTo would copy between a file and link buffers.
func TestRDMAFilesGoUncopiedWhenForced(t *testing.T) {
	data := scramble(make([]byte, 2<<20))
	inEveryMode(t, func(p *pair) {
		dir := p.TempDir()
		require.NoError(p, os.WriteFile(dir+"/in", data, 0o600))
		in, err := os.Open(dir + "/in")
		require.NoError(p, err)
		defer in.Close()
		out, err := os.Create(dir + "/out")
		require.NoError(p, err)
		defer out.Close()
		sending := testnet.Go(func() error {
			defer p.a.Close()
			_, err := io.Copy(p.a, in)
			return err
		})
		_, err = io.Copy(out, p.b)
		require.NoError(p, err)
		require.NoError(p, sending.Wait(p))
		got, err := os.ReadFile(dir + "/out")
		require.NoError(p, err)
		require.True(p, bytes.Equal(data, got))
		require.Positive(p, sdpnet.InfoOf(p.b).Counters.BytesNotCopied)
	})
}
