package sdpgo

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// Another user calls at each Unix socket of a server, in a network namespace of the
// test's own. Each socket gets a new server, as one whose closes block takes no more calls.
func TestDescriptorsSentToAServerCostOnlyTheFastPath(t *testing.T) {
	for socket, prefix := range map[string]string{"pairing": "@sdpnet-anchor/", "listing": "@sdpnet-ls/"} {
		t.Run(socket, func(t *testing.T) {
			network := testenv.NewNetwork(t)
			start := func(spec testenv.Spec) (p *testenv.Process) {
				network.Inside(func() { p = spec.Start(t) })
				return p
			}
			spec := testenv.Spec{Role: "the echo server", Program: echo(t)}
			if socket == "pairing" {
				// A server has this socket while it waits for the other end of a connection that it has dialed.
				upstream := start(spec)
				spec.Args = []string{upstream.Line()}
				upstream.Stop()
			}
			server := start(spec)
			address := server.Line()
			connect := func(path string) *testenv.Process {
				client := start(testenv.Spec{Role: "client", Args: []string{address, path}})
				client.Expect("connected")
				return client
			}
			established := connect("fast")

			pest := network.StartPest(testenv.Nobody)
			pest.RequireRefused(server, "@sdpnet/") // the listener's sign
			pest.Plague(server, prefix, 300)
			testenv.RequireUnharmed(t, server)
			require.NoError(t, established.Wait())
			for range 5 {
				require.NoError(t, connect("any").Wait())
			}
			testenv.RequireUnharmed(t, server)

			pest.Kill()
			require.NoError(t, connect("fast").Wait())
			require.NoError(t, server.Wait())
			require.Empty(t, server.Stderr())
		})
	}
}

// runClient dials an echo server, and on the path "fast" waits for the stream to move up.
// Once its input has ended, it has a payload echoed and waits for the server to close.
func runClient(args []string) error {
	address, path := args[0], args[1]
	c, err := testnet.DialTo(testnet.Auto, address)
	if err != nil {
		return err
	}
	defer c.Close()
	if path == "fast" {
		if err := testnet.EchoUntilMoved(c); err != nil {
			return err
		}
	}
	testenv.Say("connected")
	testenv.Hear()
	if err := errors.Join(testnet.RoundTrip(c, 1, payloadSize), c.CloseWrite()); err != nil {
		return err
	}
	rest, err := io.ReadAll(c)
	if len(rest) > 0 {
		return fmt.Errorf("%d bytes follow the echo", len(rest))
	}
	return err
}
