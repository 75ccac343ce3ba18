package anchor

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// A process has few trunks, so a dialer must not be able to keep one for nothing.
func TestTrunkThatGetsNoLinkIsClosed(t *testing.T) {
	t.Parallel()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	welcomed := make(chan error, 1)
	go func() { welcomed <- welcome(t.Context(), os.NewFile(uintptr(fds[0]), "trunk"), 0, nil) }()
	dialer, _, err := shm.Connect(t.Context(), fds[1], shm.Route{}, 0)
	require.NoError(t, errors.Join(err, <-welcomed))
	_, err = dialer.Open() // with no request, so only the dialer counts it
	require.NoError(t, err)
	testenv.Eventually(t, func() error {
		if !dialer.Retired() {
			return errors.New("the trunk is still open")
		}
		return nil
	})
}
