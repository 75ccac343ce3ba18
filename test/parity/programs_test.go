//go:build linux

package parity

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/rpc"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// Mirror is a net/rpc service.
type Mirror struct{}

// Reflect answers with its argument.
func (Mirror) Reflect(in []byte, out *[]byte) error {
	*out = in
	return nil
}

func TestNetRPC(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		server := rpc.NewServer()
		require.NoError(t, server.Register(Mirror{}))
		serving := testnet.Go(func() error { server.ServeConn(b); return nil })
		client := rpc.NewClient(a)
		require.NoError(t, testnet.Do(t, func() error {
			var calls []*rpc.Call
			for i := range testenv.Scale(300, 30) {
				calls = append(calls, client.Go("Mirror.Reflect", testnet.Stream{ID: uint32(i)}.Peek(1+i*i), new([]byte), nil))
			}
			for i, call := range calls {
				if <-call.Done; call.Error != nil {
					return call.Error
				}
				if string(call.Args.([]byte)) != string(*call.Reply.(*[]byte)) {
					return fmt.Errorf("reply %d differs", i)
				}
			}
			return client.Close()
		}))
		require.NoError(t, serving.Wait(t))
	})
}

// One unchanged net/http server serves each fast path and curl on one port.
func TestOnePortServesUsAndCurl(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		curl := testenv.Program(t, "curl")
		l, err := sdpnet.Listen("tcp", testnet.AnyPort(t, network))
		require.NoError(t, err)
		server := &http.Server{
			ConnContext: func(ctx context.Context, c net.Conn) context.Context {
				return context.WithValue(ctx, transportKey{}, sdpnet.TransportOf(c))
			},
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				fmt.Fprint(w, r.Context().Value(transportKey{}))
			}),
		}
		go func() { _ = server.Serve(l) }()
		defer func() { _ = server.Close() }()
		url := "http://" + l.Addr().String()

		// On this host shared memory comes first, unless it is ruled out.
		choices := map[string][]sdpnet.Transport{"shm": nil}
		if network == "rdma" {
			choices["rdma"] = []sdpnet.Transport{sdpnet.RDMA, sdpnet.TCP}
		}
		for want, transports := range choices {
			dialer := sdpnet.Dialer{Options: sdpnet.Options{Transports: transports}}
			client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}
			defer client.CloseIdleConnections()
			got, err := body(client.Get(url))
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
		out, err := exec.CommandContext(t.Context(), curl, "-q", "-sS", "--noproxy", "*", "--max-time", "60", url, url).CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.Equal(t, "tcptcp", string(out))
	})
}

// Our Dial reaches a server that knows nothing of us, with one connection and
// no stray byte, as the server's own counters show.
func TestRedisServer(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		redis := testenv.Program(t, "redis-server")
		password := rand.Text() // an adapter's address is open to other hosts
		free := listenOn(t, "tcp", testnet.OwnPort(t, network))
		require.NoError(t, free.Close())
		server := exec.Command(redis, "--bind", free.Addr().(*net.TCPAddr).IP.String(), "--port", portOf(free),
			"--requirepass", password, "--save", "", "--dir", t.TempDir())
		require.NoError(t, server.Start())
		defer func() {
			_ = server.Process.Kill()
			_ = server.Wait()
		}()
		var c sdpnet.Conn
		testenv.Eventually(t, func() (err error) { c, err = testnet.DialTo(testnet.Auto, free.Addr().String()); return err })
		defer c.Close()
		require.IsType(t, &net.TCPConn{}, c)

		value := testnet.Stream{}.Peek(1 << 20)
		requests := fmt.Sprintf("AUTH %s\r\n*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$%d\r\n%s\r\nGET k\r\n", password, len(value), value)
		write(t, c, requests)
		expect(t, c, fmt.Sprintf("+OK\r\n+OK\r\n$%d\r\n%s\r\n", len(value), value))

		const last = "INFO stats\r\nQUIT\r\n"
		write(t, c, last)
		var stats []byte
		require.NoError(t, testnet.Do(t, func() (err error) { stats, err = io.ReadAll(c); return err }))
		require.Contains(t, string(stats), "total_connections_received:1\r\n")
		require.Contains(t, string(stats), fmt.Sprintf("total_net_input_bytes:%d\r\n", len(requests)+len(last)))
	})
}
