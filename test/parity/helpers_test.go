//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// overfull is more than any transport takes with no reader.
const overfull = 24 << 20

var (
	longAgo = time.Unix(1, 0)
	never   time.Time
)

// An error names the network that the program asked for, as net's do for "tcp4".
// TestErrorsNameTheNetworkAskedFor checks that name.
var askedNetwork = strings.NewReplacer(" shm ", " tcp ", " rdma ", " tcp ")

// describe gives all that a program can learn from an error: its text, the
// types that it wraps, and how it answers net.Error's questions. The addresses
// of c, which may be nil, are replaced by their roles.
func describe(err error, c net.Conn) string {
	if err == nil {
		return "ok"
	}
	text := askedNetwork.Replace(err.Error())
	if c != nil {
		text = strings.ReplaceAll(text, c.LocalAddr().String()+"->"+c.RemoteAddr().String(), "LOCAL->REMOTE")
		text = strings.ReplaceAll(text, " "+c.LocalAddr().String()+":", " LOCAL:")
	}
	var traits []string
	for e := err; e != nil; e = errors.Unwrap(e) {
		traits = append(traits, fmt.Sprintf("%T", e))
	}
	if e, ok := err.(interface{ Timeout() bool }); ok && e.Timeout() {
		traits = append(traits, "timeout")
	}
	if e, ok := err.(interface{ Temporary() bool }); ok && e.Temporary() {
		traits = append(traits, "temporary")
	}
	return fmt.Sprint(text, " ", traits)
}

var ephemeralPort = regexp.MustCompile(`:\d{4,5}\b`)

// portless hides the ports that the kernel chose.
func portless(s string) string { return ephemeralPort.ReplaceAllString(s, ":PORT") }

// gone reports whether err is one of the two that tell a writer of a reset.
func gone(err error) bool {
	return errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
}

// onPairs runs f on each transport, with a as the dialed end and then as the
// accepted one.
func onPairs(t *testing.T, f func(t *testing.T, a, b sdpnet.Conn)) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		t.Run("dialed", func(t *testing.T) {
			a, b := testnet.Pair(t, network)
			f(t, a, b)
		})
		t.Run("accepted", func(t *testing.T) {
			b, a := testnet.Pair(t, network)
			f(t, a, b)
		})
	})
}

// onPair is onPairs with a as the dialed end only, for costly tests.
func onPair(t *testing.T, f func(t *testing.T, a, b sdpnet.Conn)) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		a, b := testnet.Pair(t, network)
		f(t, a, b)
	})
}

func write(t *testing.T, c net.Conn, s string) {
	t.Helper()
	require.NoError(t, testnet.Do(t, func() error { _, err := io.WriteString(c, s); return err }))
}

func expect(t *testing.T, c io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	require.NoError(t, testnet.Do(t, func() error { _, err := io.ReadFull(c, got); return err }))
	require.Equal(t, want, string(got))
}

// works checks that bytes still travel both ways.
func works(t *testing.T, a, b net.Conn) {
	t.Helper()
	write(t, a, "ping")
	expect(t, b, "ping")
	write(t, b, "pong")
	expect(t, a, "pong")
}

func goRead(c net.Conn) *testnet.Call {
	return testnet.Go(func() error { _, err := c.Read(make([]byte, 1)); return err })
}

func readError(t *testing.T, c net.Conn) error {
	t.Helper()
	return goRead(c).Wait(t)
}

// flood writes until an error.
func flood(c net.Conn, s *testnet.Stream) error {
	for {
		if err := s.Send(c, 1<<30, 256<<10); err != nil {
			return err
		}
	}
}

// fill writes until c takes no more, and returns how far it came.
func fill(t *testing.T, c net.Conn) testnet.Stream {
	t.Helper()
	var s testnet.Stream
	// The first byte has no deadline, which a pause of this process could outlast.
	require.NoError(t, testnet.Do(t, func() error { return s.Send(c, 1, 1) }))
	for before := int64(0); s.Offset != before; {
		before = s.Offset
		require.NoError(t, c.SetWriteDeadline(time.Now().Add(testenv.Scale(50*time.Millisecond, time.Second))))
		require.ErrorIs(t, s.Send(c, overfull, 256<<10), os.ErrDeadlineExceeded)
		require.Less(t, s.Offset, int64(overfull), "Write never blocks")
	}
	require.NoError(t, c.SetWriteDeadline(never))
	return s
}

// writeUntilError writes single bytes, as long as it takes the news of a
// closed peer to come back.
func writeUntilError(c net.Conn) error {
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if _, err := c.Write([]byte{0}); err != nil {
			return err
		}
		time.Sleep(pause)
	}
}

// abort closes c with a reset.
func abort(c sdpnet.Conn) error {
	if err := c.SetLinger(0); err != nil {
		return err
	}
	return c.Close()
}

// drained checks that c gives exactly the bytes that sent has passed, then EOF.
func drained(t *testing.T, c net.Conn, sent testnet.Stream) {
	t.Helper()
	got := testnet.Stream{ID: sent.ID}
	require.Equal(t, io.EOF, testnet.Do(t, func() error { return got.Drain(c) }))
	require.Equal(t, sent.Offset, got.Offset)
}
