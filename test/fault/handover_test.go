//go:build linux

package fault

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// heir starts an echo server on a socket that it inherits and upgrades.
func (f fastPath) heir(uid int, socket []*os.File) remote {
	f.t.Helper()
	r := f.startAs(testenv.Spec{UID: uid, Files: socket})
	r.do("inherit")
	r.do("serve")
	return r
}

func (f fastPath) listen(network string) net.Listener {
	f.t.Helper()
	l, err := testnet.ListenAt(network, f.anyPort())
	require.NoError(f.t, err)
	f.t.Cleanup(func() { l.Close() })
	return l
}

func TestMasterThatNeverAccepts(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		master, client := fast.listen(testnet.Auto), fast.start()
		socket := inheritable(t, master)

		plain := fast.startAs(testenv.Spec{Files: socket})
		plain.do("inherit-plain")
		plain.do("serve")
		client.do("dial", testnet.Auto, master.Addr())
		for range 3 {
			client.do("round-trip", 200_000)
		}
		require.Equal(t, "1", plain.do("accepted"))
		_, err := client.try("dial", fast.transport, master.Addr())
		require.Error(t, err, "a direct connection would wait for the master's Accept")
		plain.Kill()

		upgraded := fast.heir(0, socket)
		fast.movesUp(fast.start(), master.Addr())
		require.NotEqual(t, "0", upgraded.do("accepted"))
	})
}

func TestRestartsLoseNoRequest(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		l := fast.listen("tcp")
		socket := inheritable(t, l)
		server, client := fast.heir(0, socket), fast.start()
		fast.movesUp(client, l.Addr())
		client.do("load", l.Addr())
		for range testenv.Scale(30, 4) {
			successor := fast.heir(0, socket)
			server.do("retire")
			require.NoError(t, server.Wait())
			server = successor
			testenv.Eventually(t, func() error {
				if number(server.do("accepted")) < 5 {
					return fmt.Errorf("the successor has no clients after %s requests", client.do("requests"))
				}
				return nil
			})
		}
		client.do("unload")
		// The last successor found the RDMA port taken, and tries again after a pause.
		testenv.Eventually(t, func() error {
			_, err := client.try("stay", testnet.Auto, l.Addr())
			return err
		})
		fast.movesUp(client, l.Addr())
	})
}

func (p *peer) retire() error {
	f, err := p.listener.(sdpnet.Listener).File()
	if err != nil {
		return err
	}
	err = errors.Join(f.Close(), p.listener.Close())
	p.serving.Wait()
	return err
}

// A load makes a connection for each request, until one fails.
type load struct {
	stopped  atomic.Bool
	requests atomic.Int64
	clients  []*testnet.Call
}

func startLoad(address string) *load {
	l := new(load)
	request := func(size int) error {
		c, err := dial(testnet.Auto, address)
		if err != nil {
			return err
		}
		defer c.Close()
		return testnet.RoundTrip(c, 1, size)
	}
	for _, size := range []int{100, 100, 300_000} { // the last is enough to start a move
		l.clients = append(l.clients, testnet.Go(func() error {
			for ; !l.stopped.Load(); l.requests.Add(1) {
				if err := request(size); err != nil {
					fmt.Fprintln(os.Stderr, err)
					return err
				}
			}
			return nil
		}))
	}
	return l
}

func (l *load) count() int64 { return l.requests.Load() }

func (l *load) finish() (err error) {
	l.stopped.Store(true)
	for _, c := range l.clients {
		err = errors.Join(err, c.Err())
	}
	return err
}

// This is systemd's socket activation.
func TestRootMakesTheSocketAndAnotherUserServes(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		l := fast.listen("tcp")
		fast.heir(stranger, inheritable(t, l))
		for _, uid := range []int{0, stranger, otherStranger} {
			fast.movesUp(fast.startAs(testenv.Spec{UID: uid}), l.Addr())
		}
	})
}

func sharePort(address string) (net.Listener, error) {
	config := sdpnet.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		failed := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return errors.Join(failed, err)
	}}
	return config.Listen(context.Background(), "tcp", address)
}

func TestWorkersThatShareAPort(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		address, workers := fast.anyPort(), make([]remote, testenv.Scale(4, 2))
		for i := range workers {
			workers[i] = fast.start()
			address = workers[i].do("share-port", address)
			workers[i].do("serve")
		}
		client := fast.start()
		for dials, unused := 1, true; unused; dials++ {
			require.Less(t, dials, 200, "a worker gets no connections")
			fast.movesUp(client, address)
			accepted := 0
			unused = false
			for _, worker := range workers {
				n := number(worker.do("accepted"))
				accepted, unused = accepted+n, unused || n == 0
			}
			require.Equal(t, dials, accepted, "the workers see no connection but the client's own")
		}
	})
}
