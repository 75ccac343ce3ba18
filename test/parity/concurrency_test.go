//go:build linux

package parity

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestConcurrentWritesStayWhole(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		// Writer i sends records of sizes[i] bytes, all equal to i.
		sizes := []int{1, 61, 4097, 70_001, 300_007, testenv.Scale(2_000_003, 100_003)}
		records := testenv.Scale(20, 4)
		var writers []*testnet.Call
		for i, size := range sizes {
			record := bytes.Repeat([]byte{byte(i)}, size)
			writers = append(writers, testnet.Go(func() (err error) {
				for n := 0; n < records && err == nil; n++ {
					if n%2 == 0 {
						_, err = a.Write(record)
					} else {
						_, err = sdpnet.WriteBuffers(a, &net.Buffers{record[:size/3], record[size/3:]})
					}
				}
				return err
			}))
		}
		require.NoError(t, testnet.Do(t, func() error {
			buf := make([]byte, 2_000_003)
			for range records * len(sizes) {
				if _, err := io.ReadFull(b, buf[:1]); err != nil {
					return err
				}
				record := buf[:sizes[buf[0]]]
				if _, err := io.ReadFull(b, record[1:]); err != nil {
					return err
				}
				if bytes.Count(record, record[:1]) != len(record) {
					return fmt.Errorf("another write broke into one of %d bytes", len(record))
				}
			}
			return nil
		}))
		for _, w := range writers {
			require.NoError(t, w.Wait(t))
		}
	})
}

func TestConcurrentReadsShareTheStream(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		data := testnet.Stream{}.Peek(testenv.Scale(4<<20, 256<<10))
		var want, got [256]int
		for _, v := range data {
			want[v]++
		}
		var counts [5][256]int
		var readers []*testnet.Call
		for i := range counts {
			readers = append(readers, testnet.Go(func() error {
				for buf := make([]byte, 100<<(2*i)); ; {
					n, err := b.Read(buf)
					if err != nil {
						return err
					}
					for _, v := range buf[:n] {
						counts[i][v]++
					}
				}
			}))
		}
		write(t, a, string(data))
		require.NoError(t, a.Close())
		for i, r := range readers {
			require.Equal(t, io.EOF, r.Wait(t))
			for v, n := range counts[i] {
				got[v] += n
			}
		}
		require.Equal(t, want, got)
	})
}

// Every method races with every other, and with Close, on both ends.
func TestEveryMethodAtOnce(t *testing.T) {
	expected := []error{
		nil, io.EOF, net.ErrClosed, os.ErrDeadlineExceeded, io.ErrShortWrite, errOther,
		syscall.EPIPE, syscall.ECONNRESET, syscall.ENOTCONN,
	}
	hammer := func(c sdpnet.Conn, closed *atomic.Bool) error {
		for {
			late := closed.Load()
			p := probes[rand.IntN(len(probes))]
			if strings.HasPrefix(p.name, "Close") && rand.IntN(20) != 0 {
				p = probe{name: "a large Write", call: func(c sdpnet.Conn) (int64, error) {
					sdpnet.InfoOf(c)
					return counted(c.Write(zeros[:rand.IntN(200_000)]))
				}}
			}
			_, err := p.call(c)
			known := false
			for _, e := range expected {
				known = known || errors.Is(err, e)
			}
			if !known {
				return fmt.Errorf("%s: %w", p.name, err)
			}
			if late {
				return nil
			}
		}
	}
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		for range testenv.Scale(60, 10) {
			ends := []sdpnet.Conn{testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)}
			var closed atomic.Bool
			var calls []*testnet.Call
			for i := range 8 {
				calls = append(calls, testnet.Go(func() error { return hammer(ends[i%2], &closed) }))
			}
			time.Sleep(rand.N(testenv.Scale(2*time.Millisecond, 50*time.Millisecond)))
			closed.Store(true)
			for _, c := range ends {
				calls = append(calls, testnet.Go(func() error { c.Close(); return nil }))
			}
			for _, call := range calls {
				require.NoError(t, call.Wait(t))
			}
		}
	})
}

// Pauses of every length put the writer's wake-up at each stage of the
// reader's going to sleep.
func TestNoWakeUpIsLost(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		go testnet.ServeEcho(l)
		for _, conns := range []int{1, 16} {
			var calls []*testnet.Call
			for id := range conns {
				c := testnet.Dial(t, network, l.Addr().String())
				calls = append(calls, testnet.Go(func() error {
					for range testenv.Scale(4000, 160) / conns {
						for until := time.Now().Add(rand.N(time.Microsecond << rand.IntN(9))); time.Now().Before(until); {
							continue // Sleep is too coarse
						}
						if err := testnet.RoundTrip(c, uint32(id), 1+rand.IntN(200)); err != nil {
							return err
						}
					}
					return nil
				}))
			}
			for _, call := range calls {
				require.NoError(t, call.Wait(t))
			}
		}
	})
}
