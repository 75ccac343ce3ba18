//go:build linux

package fault

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A dial that waited for the stopped server would have to give up on the fast
// path. So a server that is only busy cannot delay one either.
func TestDialDoesNotWaitForTheServer(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		server, address := fast.serve()
		known := fast.start()
		fast.movesUp(known, address)
		clients := []remote{known}
		if fast.transport == "shm" { // the first dial to another host may wait
			clients = append(clients, fast.start())
		}
		server.Stop()
		for _, client := range clients {
			client.do("dial", testnet.Auto, address)
			require.True(t, onTransport(client.do("path"), fast.transport))
		}
		server.Continue()
		for _, client := range clients {
			client.do("move-up")
		}
	})
}

func TestAcceptDoesNotWaitForTheDialer(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		server, client := fast.start(), fast.start()
		client.do("dial", testnet.Auto, server.do("listen", testnet.Auto, fast.anyPort()))
		client.do("send", 100)
		client.Stop()
		server.do("accept")
		require.True(t, onTransport(server.do("path"), fast.transport))
		server.do("receive", 100)
		server.do("echo")
		client.Continue()
		client.do("move-up")
	})
}

// A stuckLog blocks every call once it is armed, until it is released.
type stuckLog struct {
	slog.Handler
	armed             atomic.Bool
	enter             func()
	entered, released chan struct{}
}

func (*stuckLog) Enabled(context.Context, slog.Level) bool { return true }

func (l *stuckLog) Handle(context.Context, slog.Record) error {
	if l.armed.Load() {
		l.enter()
		<-l.released
	}
	return nil
}

func TestBlockedLoggerStallsNoOtherListener(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		log := &stuckLog{Handler: slog.DiscardHandler, entered: make(chan struct{}), released: make(chan struct{})}
		log.enter = sync.OnceFunc(func() { close(log.entered) })
		config := sdpnet.ListenConfig{Backlog: 1, Options: sdpnet.Options{Logger: slog.New(log)}}
		logged := func() net.Listener {
			l, err := config.Listen(t.Context(), "tcp", fast.anyPort())
			require.NoError(t, err)
			t.Cleanup(func() { l.Close() })
			return l
		}
		serving, full, other := logged(), logged(), fast.listen(testnet.Auto)
		defer close(log.released)
		go testnet.ServeEcho(serving)
		go testnet.ServeEcho(other)

		client, busy := fast.start(), fast.start()
		networks := []string{testnet.Auto, fast.transport}
		for _, network := range networks {
			client.do("hold", network, other.Addr(), 2)
		}
		// Refusals are logged. These keep the poller busy, which the other listener needs too.
		busy.do("dial", fast.transport, full.Addr())
		busy.do("churn", fast.transport, full.Addr())
		moment()
		log.armed.Store(true)
		fast.start().Send("stay", testnet.Auto, serving.Addr())
		require.NoError(t, testnet.Do(t, func() error { <-log.entered; return nil }))
		for range testenv.Scale(10, 1) {
			moment()
			client.do("carry", 100_000)
			for _, network := range networks {
				require.True(t, onTransport(client.do("stay", network, other.Addr()), fast.transport))
			}
		}
	})
}
