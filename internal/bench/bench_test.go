package bench

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	brief    = 10 * time.Millisecond
	patience = 30 * time.Second
)

func listen(t *testing.T) (net.Listener, Dial) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l, func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", l.Addr().String())
	}
}

// serve starts s, and returns a function that waits for its next complaint.
func serve(t *testing.T, s *Server) (Dial, func() error) {
	l, dial := listen(t)
	failures := make(chan error, 100)
	s.Failed = func(_ net.Addr, err error) { failures <- err }
	go s.Serve(l)
	return dial, func() error {
		select {
		case err := <-failures:
			return err
		case <-time.After(patience):
			return nil
		}
	}
}

// impostor answers one connection with handle, once it has read the request.
func impostor(t *testing.T, handle func(net.Conn)) Dial {
	l, dial := listen(t)
	go func() {
		if c, err := l.Accept(); err == nil {
			defer c.Close()
			_, _ = io.CopyN(io.Discard, c, int64(requestLen))
			handle(c)
		}
	}()
	return dial
}

func send(t *testing.T, dial Dial, b []byte) net.Conn {
	c, err := dial(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	_, err = c.Write(b)
	require.NoError(t, err)
	return c
}

func load(dial Dial, conns, size int) Load {
	return Load{Dial: dial, Conns: conns, Size: size, Window: Window{Length: brief}}
}

func TestWorkloadsRun(t *testing.T) {
	dial, _ := serve(t, new(Server))
	for name, run := range map[string]func(Load, context.Context) (Result, error){
		"ping-pong": Load.PingPong, "upload": Load.Upload, "download": Load.Download, "churn": Load.Churn,
		"round trips": func(l Load, ctx context.Context) (Result, error) { return l.RoundTrips(ctx, nil) },
		"paced": func(l Load, ctx context.Context) (Result, error) {
			return l.RoundTrips(ctx, AtRandom(time.Millisecond))
		},
	} {
		for _, size := range []int{1, 61, MaxSize} {
			var events []string
			l := load(dial, 2, size)
			l.Ready = func() bool { events = append(events, "asked"); return len(events) == 2 }
			l.Opened = func() { events = append(events, "opened") }
			l.Closed = func() { events = append(events, "closed") }
			r, err := run(l, t.Context())
			require.NoError(t, err, name)
			assert.Positive(t, r.PerSecond(), name)
			assert.Equal(t, []string{"asked", "asked", "opened", "closed"}, events, name)
			if r.Times != nil {
				assert.Positive(t, r.Times.Quantile(0.5), name)
			}
		}
	}
}

func TestUploadLeavesTheWarmUpOut(t *testing.T) {
	var read, warmUp atomic.Int64
	dial, _ := serve(t, &Server{ReadSize: 100, Work: func(n int) { read.Add(int64(n)) }})
	l := load(func(ctx context.Context) (net.Conn, error) {
		c, err := dial(ctx)
		return countedConn{c.(*net.TCPConn), &warmUp}, err
	}, 1, 64)
	var before int64
	l.Ready = func() bool { return true }
	l.Opened = func() { before = warmUp.Load() - int64(requestLen) }
	r, err := l.Upload(t.Context())
	require.NoError(t, err)
	assert.Positive(t, before)
	assert.Equal(t, read.Load()-before, r.Ops*64)
}

type countedConn struct {
	*net.TCPConn
	written *atomic.Int64
}

func (c countedConn) Write(b []byte) (int, error) {
	c.written.Add(int64(len(b)))
	return c.TCPConn.Write(b)
}

func TestMain(m *testing.M) {
	RunIfPeer(func(factor int, parent *Parent) error {
		for {
			var n int
			if err := parent.Receive(&n); err != nil {
				return unlessEOF(err)
			}
			if n < 0 {
				return errors.New("a negative number")
			}
			if err := parent.Send(n * factor); err != nil {
				return err
			}
		}
	})
	os.Exit(m.Run())
}

func TestPeer(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	var n int
	p, err := StartJob(t.Context(), 6)
	require.NoError(t, err)
	require.NoError(t, p.Send(7))
	require.NoError(t, p.Receive(&n))
	assert.Equal(t, 42, n)
	assert.NoError(t, p.Stop())

	p, err = StartJob(t.Context(), 6)
	require.NoError(t, err)
	require.NoError(t, p.Send(-1))
	assert.EqualError(t, p.Receive(&n), "a negative number")

	ctx, cancel := context.WithCancel(t.Context())
	p, err = StartJob(ctx, 6)
	require.NoError(t, err)
	cancel()
	assert.ErrorContains(t, p.Receive(&n), "gave no reply")
}

func TestClientsNoticeLoss(t *testing.T) {
	t.Run("stale echo", func(t *testing.T) {
		dial := impostor(t, func(c net.Conn) {
			for _, err := io.CopyN(io.Discard, c, 64); err == nil; _, err = io.CopyN(io.Discard, c, 64) {
				_, _ = c.Write(Message(64))
			}
		})
		_, err := load(dial, 1, 64).PingPong(t.Context())
		assert.ErrorIs(t, err, errWrongEcho)
	})
	t.Run("short count", func(t *testing.T) {
		dial := impostor(t, func(c net.Conn) {
			_, _ = io.Copy(io.Discard, c)
			_, _ = c.Write([]byte{0, 0, 0, 0, 0, 0, 0, 63})
		})
		_, err := load(dial, 1, 64).Upload(t.Context())
		assert.ErrorContains(t, err, "the sink read 63 bytes of")
	})
	t.Run("wrong download", func(t *testing.T) {
		dial := impostor(t, func(c net.Conn) { _, _ = c.Write(make([]byte, 64)) })
		_, err := load(dial, 1, 64).Download(t.Context())
		assert.ErrorContains(t, err, "wrong message")
	})
	t.Run("silence", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		dial := impostor(t, func(c net.Conn) {
			cancel()
			_, _ = io.Copy(io.Discard, c)
		})
		_, err := load(dial, 1, 64).RoundTrips(ctx, nil)
		assert.ErrorIs(t, err, context.Canceled)
	})
}

func TestServerRefusesBadInput(t *testing.T) {
	dial, complaint := serve(t, new(Server))
	for want, input := range map[string][]byte{
		"not a benchmark request":    []byte("GET / HTTP/1.1\r\n"),
		"unknown workload 9":         request{9, 64}.append(nil),
		"message size 0 is":          request{kindEcho, 0}.append(nil),
		"message size 1048577 is":    request{kindSink, MaxSize + 1}.append(nil),
		"message size 4294967295 is": request{kindEcho, -1}.append(nil),
		"byte 0 of the stream":       append(request{kindSink, 64}.append(nil), patternAt(1)),
	} {
		send(t, dial, input)
		assert.ErrorContains(t, complaint(), want)
	}
}

func TestServerLimits(t *testing.T) {
	t.Run("connections", func(t *testing.T) {
		s := &Server{MaxConns: 1}
		dial, complaint := serve(t, s)
		first, err := DialEcho(t.Context(), dial, 1)
		require.NoError(t, err)
		_, err = DialEcho(t.Context(), dial, 1)
		require.Error(t, err)
		require.ErrorContains(t, complaint(), "already serving 1")
		require.NoError(t, first.RoundTrip())

		first.Close()
		require.Eventually(t, func() bool { return s.open.Load() == 0 }, patience, time.Millisecond)
		_, err = DialEcho(t.Context(), dial, 1)
		require.NoError(t, err)
	})
	t.Run("slow request", func(t *testing.T) {
		dial, complaint := serve(t, &Server{RequestTimeout: brief})
		send(t, dial, []byte(magic))
		assert.ErrorIs(t, complaint(), os.ErrDeadlineExceeded)
	})
	t.Run("lifetime", func(t *testing.T) {
		dial, complaint := serve(t, &Server{Lifetime: brief})
		_, err := Load{Dial: dial, Conns: 1, Size: 64, Window: Window{Length: patience}}.PingPong(t.Context())
		assert.Error(t, err)
		assert.ErrorIs(t, complaint(), os.ErrDeadlineExceeded)
	})
}

func TestRate(t *testing.T) {
	var calls atomic.Int64
	op := func() error { calls.Add(1); return nil }
	r, err := Window{Length: brief}.Rate(t.Context(), op, op)
	require.NoError(t, err)
	assert.Positive(t, r.Ops)
	assert.LessOrEqual(t, r.Ops, calls.Load())

	r, err = Window{Length: time.Nanosecond}.Rate(t.Context(), func() error { time.Sleep(brief); return nil })
	require.NoError(t, err)
	assert.Positive(t, r.Ops, "an operation that outlasts the measurement")

	broken := errors.New("broken")
	_, err = Window{Length: time.Hour}.Rate(t.Context(), op, func() error { return broken })
	assert.ErrorIs(t, err, broken)
}

func TestHistogram(t *testing.T) {
	var h Histogram
	assert.Zero(t, h.Quantile(0.5))
	for d := range time.Duration(100) {
		h.Add(d + 1)
	}
	assert.Equal(t, []time.Duration{1, 50, 99, 100}, []time.Duration{h.Quantile(0), h.Quantile(0.5), h.Quantile(0.99), h.Quantile(1)})

	for _, d := range []time.Duration{127, 128, 255, 256, 257, 511, 512, 12345, time.Second, math.MaxInt64} {
		var h Histogram
		h.Add(d)
		assert.InEpsilon(t, float64(d), float64(h.Quantile(0.5)), 0.004)
	}
}

func TestSpeedupPairsRounds(t *testing.T) {
	a, b := []float64{2, 30, 40}, []float64{1, 3, 20}
	got, err := PerSecond.Speedup(a, b)
	require.NoError(t, err)
	assert.Equal(t, 2.0, got, "the ratio of the medians would be 10")
	got, err = Nanoseconds.Speedup(a, b)
	require.NoError(t, err)
	assert.Equal(t, 0.5, got)
	_, err = PerSecond.Speedup(a, b[:2])
	assert.Error(t, err)
	assert.Equal(t, 2.5, Median([]float64{4, 1, 3, 2}))
}

func TestFormat(t *testing.T) {
	for want, got := range map[string]string{
		"412 ns":    Nanoseconds.Format(412.3),
		"1.00 µs":   Nanoseconds.Format(999.7),
		"23.5 M/s":  PerSecond.Format(23.46e6),
		"1500 GB/s": BytesPerSecond.Format(1.5e12),
		"0 B":       Bytes.Format(0),
		"0.042x":    FormatRatio(0.042),
		"10.0x":     FormatRatio(9.999),
	} {
		assert.Equal(t, want, got)
	}
}
