package cm

import (
	"errors"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func greetingPair(t *testing.T) (*greeted, *greeter) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer l.Close()
	dialed, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	accepted, err := l.AcceptTCP()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = dialed.Close(), accepted.Close() })
	dialer, acceptor := &pairing{anchor: newAnchor(dialed, shmConfig), dialed: true}, &pairing{anchor: newAnchor(accepted, shmConfig)}
	return dialer.expectGreeting(nil, func() {}), acceptor.offerGreeting(nil, func() error { return nil })
}

// A stranger can ask in the dialer's name.
func TestGreetingThatTheDialerDidNotAskForDrawsNoReset(t *testing.T) {
	for name, end := range map[string]func(*greeted) error{
		"Close": (*greeted).Close,
		"Write and exit": func(g *greeted) error {
			_, err := g.Write([]byte{1})
			return errors.Join(err, g.Anchor.Close())
		},
	} {
		dialer, acceptor := greetingPair(t)
		acceptor.greetNow()
		testenv.Eventually(t, func() error {
			if !host.Readable(dialer.socket) {
				return errors.New("the greeting has not arrived")
			}
			return nil
		})
		require.NoError(t, end(dialer))
		_, err := io.ReadAll(acceptor)
		require.NoError(t, err, name)
	}
}

func TestDescriptorIsNotGivenOutWhileAGreetingMayCome(t *testing.T) {
	t.Parallel()
	dialer, acceptor := greetingPair(t)
	dialer.hasten = func() {}
	dialer.withdraw = func() error { return errNobodyKnows }
	raw, err := dialer.SyscallConn()
	require.NoError(t, err)
	require.ErrorIs(t, raw.Control(func(uintptr) { t.Error("the callback has run") }), errUnsettled)

	t.Log("the connection is as it was")
	_, err = acceptor.Write([]byte{1})
	require.NoError(t, errors.Join(err, acceptor.Close()))
	got := make([]byte, 100)
	require.NoError(t, raw.Control(func(fd uintptr) {
		n, err := unix.Read(int(fd), got)
		require.NoError(t, err)
		require.Equal(t, []byte{1}, got[:n])
	}))
}

func TestQuietAcceptorThatHalfClosesSendsOnlyItsFIN(t *testing.T) {
	dialer, acceptor := greetingPair(t)
	require.NoError(t, acceptor.CloseWrite())
	got, err := io.ReadAll(dialer.Anchor)
	require.NoError(t, err)
	require.Empty(t, got)
}

func TestWriteAfterAHalfCloseThatIsHeldBackFails(t *testing.T) {
	dialer, acceptor := greetingPair(t)
	require.NoError(t, acceptor.CloseWrite())
	_, err := acceptor.Write([]byte{1})
	require.ErrorIs(t, err, unix.EPIPE)
	got, err := io.ReadAll(dialer.Anchor)
	require.NoError(t, err)
	require.Empty(t, got)
}
