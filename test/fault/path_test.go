//go:build linux

package fault

import (
	"net"
	"strings"
	"testing"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A fastPath starts processes whose "tcp" connections can move to one transport.
type fastPath struct {
	t         *testing.T
	transport string
	host      string
	network   *testenv.Network // nil for the test's own
}

func onFastPaths(t *testing.T, f func(t *testing.T, fast fastPath)) {
	for _, transport := range []string{"shm", "rdma"} {
		t.Run(transport, func(t *testing.T) {
			f(t, fastPath{t: t, transport: transport, host: testenv.Host(t, transport)})
		})
	}
}

func (f fastPath) anyPort() string { return net.JoinHostPort(f.host, "0") }

func (f fastPath) start() remote { f.t.Helper(); return f.startAs(testenv.Spec{}) }

func (f fastPath) startAs(spec testenv.Spec) (r remote) {
	f.t.Helper()
	spec.Env = append(spec.Env, "SDPNET_TRANSPORTS=tcp,"+f.transport)
	if f.network == nil {
		return startAs(f.t, spec)
	}
	f.network.Inside(func() { r = startAs(f.t, spec) })
	return r
}

// serve starts an echo server on "tcp".
func (f fastPath) serve() (server remote, address string) {
	f.t.Helper()
	server = f.start()
	return server, server.serve(testnet.Auto, f.anyPort())
}

// movesUp fails the test unless a new stream from client to the echo server at
// address moves to the transport.
func (f fastPath) movesUp(client remote, address any) {
	f.t.Helper()
	if got := client.do("stay", testnet.Auto, address); !onTransport(got, f.transport) {
		f.t.Fatalf("the path is %s, want %s", got, f.transport)
	}
}

// onTransport reports whether a result of [path] names the transport.
func onTransport(path, transport string) bool {
	first, _, _ := strings.Cut(path, " ")
	return first == transport
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}
