package host

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func unixPair(t *testing.T) (ours *UnixConn, theirs int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	ours = NewUnixConn(fds[0])
	t.Cleanup(func() { _, _ = ours.Close(), unix.Close(fds[1]) })
	return ours, fds[1]
}

func TestReceiveTakesAtMostOneDescriptor(t *testing.T) {
	for _, flags := range []int{0, unix.MSG_OOB} {
		ours, theirs := unixPair(t)
		receive := func() (n, fd int, err error) {
			require.NoError(t, ours.Raw().Control(func(socket uintptr) { n, fd, err = Receive(int(socket), make([]byte, 8)) }))
			return n, fd, err
		}
		if unix.Sendmsg(theirs, []byte{1}, unix.UnixRights(0), nil, flags) != nil {
			require.NotZero(t, flags) // not every kernel has urgent data on Unix sockets
			continue
		}
		n, fd, err := receive()
		require.NoError(t, err)
		require.Equal(t, 1, n)
		require.NoError(t, unix.Close(fd))

		require.NoError(t, unix.Sendmsg(theirs, []byte{2}, unix.UnixRights(0, 0), nil, flags))
		for range 2 { // the message stays where it is
			_, _, err = receive()
			require.ErrorIs(t, err, unix.EPROTO)
		}
	}
}

func TestUnixListenerFreesItsNameAtOnce(t *testing.T) {
	name := "@sdpnet-test/" + t.TempDir()
	for range 3 {
		l, err := Here.ListenUnix(name)
		require.NoError(t, err)
		caller, err := Here.DialUnix(name)
		require.NoError(t, err)
		require.NoError(t, caller.Close())
		c, err := l.Accept(t.Context())
		require.NoError(t, err)
		_, err = c.Read(make([]byte, 1))
		require.Equal(t, io.EOF, err)
		require.NoError(t, c.Close())
		require.NoError(t, l.Close())
		_, err = l.Accept(t.Context())
		require.Error(t, err)
	}
}
