package rdma_test

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// session makes a connection, moves enough to grow its buffers, and closes everything.
func session(t *testing.T) {
	l, err := sdpnet.Listen("rdma", anyPort(t).String())
	require.NoError(t, err)
	c, err := sdpnet.Dial("rdma", l.Addr().String())
	require.NoError(t, err)
	accepted, err := l.Accept()
	require.NoError(t, err)
	echoed := testnet.Go(func() error { testnet.Echo(accepted); return nil })
	require.NoError(t, testnet.RoundTrip(c, 1, 300_000))
	require.NoError(t, c.Close())
	<-echoed.Done()
	require.NoError(t, l.Close())
}

func TestRDMAInsideAndOutsideABubble(t *testing.T) {
	anyPort(t)
	synctest.Test(t, session)
	begin(t)
	session(t)
	outside := echoing(t)
	synctest.Test(t, session)
	roundTrip(t, outside, 300_000)
}

func TestRDMALeavesNoGoroutine(t *testing.T) {
	begin(t)
	session(t)
	testenv.Eventually(t, func() error {
		stacks := make([]byte, 1<<20)
		for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
			if strings.Contains(stack, "sdpnet") && !strings.Contains(stack, "testing.") {
				return errors.New(stack)
			}
		}
		return nil
	})
}

func TestRDMALastOfTheAddressSpaceIsLeftToGo(t *testing.T) {
	t.Setenv("SDPNET_ZEROCOPY", "off")
	begin(t)
	first := echoing(t)
	addr, _ := listenBare(t, anyPort(t))

	var before unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_AS, &before))
	defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_AS, &before)) }()
	statm, err := os.ReadFile("/proc/self/statm")
	require.NoError(t, err)
	pages, err := strconv.ParseUint(strings.Fields(string(statm))[0], 10, 64)
	require.NoError(t, err)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: pages*uint64(os.Getpagesize()) + 250<<20, Max: before.Max}))

	for links := 0; err == nil; links++ {
		require.Less(t, links, 100, "one arena holds fewer")
		e, bindErr := rdmacm.Bind(anyPort(t), &own)
		require.NoError(t, bindErr)
		require.NoError(t, e.Resolve(t.Context(), addr))
		var l *rdma.Link
		if l, err = rdma.NewLink(t.Context(), e, &own); err == nil {
			defer l.Close(link.Abandon)
		} else {
			e.Close()
		}
	}
	require.ErrorContains(t, err, "ulimit -v")
	require.NotContains(t, err.Error(), "memlock")
	roundTrip(t, first, 300_000)
}
