//go:build linux

package zerocopy

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestMain(m *testing.M) { testenv.Main(m, map[string]testenv.Role{"echo": echo}) }

// echo sends back each block of one connection. It sets its memlock limit to the
// numbers that it hears.
func echo(args []string) error {
	l, err := sdpnet.Listen("rdma", args[0])
	if err != nil {
		return err
	}
	go func() {
		for line, ok := testenv.Hear(); ok; line, ok = testenv.Hear() {
			var limit unix.Rlimit
			err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
			n, _ := strconv.ParseUint(line, 10, 64)
			limit.Cur = min(n, limit.Max)
			testenv.Say(errors.Join(err, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)))
		}
	}()
	testenv.Say(l.Addr())
	c, err := l.Accept()
	for b := make([]byte, size); err == nil; {
		if _, err = io.ReadFull(c, b); err == nil {
			_, err = c.Write(b)
		}
	}
	return err
}

// farEnd is a connection to an echo process that has no privileges.
type farEnd struct {
	*testing.T
	net.Conn
	process *testenv.Process
}

func withAnotherProcess(t *testing.T, f func(e farEnd)) {
	for _, mode := range []sdpnet.ZeroCopyMode{sdpnet.ZeroCopyRead, sdpnet.ZeroCopyWrite} {
		t.Run(mode.String(), func(t *testing.T) {
			spec := testenv.Spec{Role: "echo", Args: []string{testnet.AnyPort(t, "rdma")}, Env: []string{"SDPNET_ZEROCOPY=" + mode.String()}}
			if os.Geteuid() == 0 {
				spec.UID = testenv.Nobody
			}
			process := spec.Start(t)
			f(farEnd{t, dial(t, sdpnet.Options{ZeroCopy: mode}, process.Line()), process})
		})
	}
}

// exchange returns how many bytes were not copied, in both directions together.
func (e farEnd) exchange() int {
	from, to := scramble(make([]byte, size)), make([]byte, size)
	before := sdpnet.InfoOf(e.Conn).Counters.BytesNotCopied
	require.NoError(e, testnet.Do(e, func() error {
		_, err := e.Write(from)
		if err == nil {
			_, err = io.ReadFull(e, to)
		}
		return err
	}))
	require.True(e, bytes.Equal(from, to), "wrong bytes")
	return int(sdpnet.InfoOf(e.Conn).Counters.BytesNotCopied - before)
}

func (e farEnd) exchangeUncopied() {
	testenv.Eventually(e, func() error {
		if e.exchange() < 2*(size-maxHead) {
			return errors.New("copied every time")
		}
		return nil
	})
}

func TestRDMAOutOfMemlockMeansCopying(t *testing.T) {
	withAnotherProcess(t, func(e farEnd) {
		e.exchangeUncopied()
		e.process.Send(0)
		e.process.Expect("<nil>")
		require.Zero(e, e.exchange())
		e.process.Send(8 << 20)
		e.process.Expect("<nil>")
		e.exchangeUncopied()
	})
}

// A stopped process answers no offer, so the Write is still in its transfer.
func TestRDMAPeerIsKilledDuringATransfer(t *testing.T) {
	withAnotherProcess(t, func(e farEnd) {
		e.exchangeUncopied()
		e.process.Stop()
		var n int
		writing := testnet.Go(func() (err error) {
			n, err = e.Write(make([]byte, size))
			return err
		})
		time.Sleep(100 * time.Millisecond)
		e.process.Kill()
		require.ErrorIs(e, writing.Wait(e), syscall.ECONNRESET)
		require.LessOrEqual(e, n, maxHead)
	})
}
