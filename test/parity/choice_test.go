//go:build linux

package parity

import (
	"net"
	"net/netip"
	"reflect"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestPortsAndPeersChooseWhatMoves(t *testing.T) {
	prefixes := func(s string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(s)} }
	for name, c := range map[string]struct {
		options func(port uint16) sdpnet.Options
		env     func(port string) (ports, peers string)
		why     string
	}{
		"its port":        {options: func(p uint16) sdpnet.Options { return sdpnet.Options{Ports: []sdpnet.PortRange{{First: p, Last: p}}} }},
		"other ports":     {options: func(uint16) sdpnet.Options { return sdpnet.Options{Ports: []sdpnet.PortRange{{First: 1, Last: 9}}} }, why: "port"},
		"its prefix":      {options: func(uint16) sdpnet.Options { return sdpnet.Options{Peers: prefixes("127.0.0.0/8")} }},
		"other prefixes":  {options: func(uint16) sdpnet.Options { return sdpnet.Options{Peers: prefixes("10.0.0.0/8")} }, why: "peer"},
		"both variables":  {env: func(p string) (string, string) { return "80, 1000-" + p, "::1,127.0.0.1" }},
		"SDPNET_PORTS":    {env: func(string) (string, string) { return "80,443-445", "" }, why: "port"},
		"SDPNET_PEERS":    {env: func(string) (string, string) { return "", "fd00::/8" }, why: "peer"},
		"both narrow too": {func(uint16) sdpnet.Options { return sdpnet.Options{Peers: prefixes("127.0.0.0/8")} }, func(string) (string, string) { return "", "::1" }, "peer"},
	} {
		for _, end := range []string{"dialer", "listener"} {
			t.Run(name+" at the "+end, func(t *testing.T) {
				socket := testnet.Listen(t, "tcp").(*net.TCPListener)
				port := socket.Addr().(*net.TCPAddr).AddrPort().Port()
				optionsAt := func(here string) (o sdpnet.Options) {
					var ports, peers string
					if here == end && c.env != nil {
						ports, peers = c.env(strconv.Itoa(int(port)))
					}
					t.Setenv("SDPNET_PORTS", ports)
					t.Setenv("SDPNET_PEERS", peers)
					if here == end && c.options != nil {
						o = c.options(port)
					}
					return o
				}
				l, err := (&sdpnet.ListenConfig{Options: optionsAt("listener")}).Upgrade(socket)
				require.NoError(t, err)
				defer l.Close()
				a, err := (&sdpnet.Dialer{Options: optionsAt("dialer")}).Dial("tcp", l.Addr().String())
				require.NoError(t, err)
				defer a.Close()
				b := testnet.Accept(t, l)
				if c.why == "" {
					testnet.MoveUp(t, a, b)
					return
				}
				require.IsType(t, &net.TCPConn{}, b)
				require.NoError(t, testnet.Do(t, func() error { go testnet.Echo(b); return testnet.RoundTrip(a, 1, 1<<20) }))
				require.Zero(t, sdpnet.InfoOf(a).Paths.SHM)
				if end == "dialer" {
					require.Contains(t, sdpnet.InfoOf(a).PassedOver[0].Cause, c.why+" is not among those chosen")
				}
			})
		}
	}
}

func TestBadPortsAndPeersFailTheCall(t *testing.T) {
	for name, texts := range map[string][]string{"SDPNET_PORTS": {"http", "9-1", "70000", "80;81"}, "SDPNET_PEERS": {"db", "10.0.0.0/33"}} {
		for _, text := range texts {
			t.Run(text, func(t *testing.T) {
				t.Setenv(name, text)
				_, err := sdpnet.Listen("tcp", "127.0.0.1:0")
				require.ErrorContains(t, err, name+" has")
			})
		}
	}
}

// A field that package net adds to its Dialer must not be dropped without a thought.
func TestDialerFromKeepsEveryField(t *testing.T) {
	var plain net.Dialer
	v := reflect.ValueOf(&plain).Elem()
	for field, value := range v.Fields() {
		switch {
		case !field.IsExported():
		case value.Kind() == reflect.Func:
			value.Set(reflect.MakeFunc(field.Type, nil))
		case value.Kind() == reflect.Int64:
			value.SetInt(1)
		}
	}
	plain.Deadline, plain.LocalAddr, plain.Resolver, plain.KeepAliveConfig.Enable = longAgo, &net.TCPAddr{}, &net.Resolver{}, true
	ours := reflect.ValueOf(sdpnet.DialerFrom(&plain)).Elem()
	for field := range v.Fields() {
		if field.IsExported() && field.Name != "DualStack" && field.Name != "Cancel" {
			require.False(t, ours.FieldByName(field.Name).IsZero(), field.Name)
		}
	}
}

// Go's listeners use MPTCP, which on some kernels cannot be asked for IPV6_V6ONLY.
func TestWildcardServesTheFamiliesOfItsSocket(t *testing.T) {
	for _, fast := range []string{"shm", "rdma"} {
		t.Run(fast, func(t *testing.T) {
			host := testenv.Host(t, fast)
			for network, servesIPv4 := range map[string]bool{"tcp": true, "tcp6": false} {
				l, err := sdpnet.Listen(network, "[::]:0")
				require.NoError(t, err)
				defer l.Close()
				c, err := testnet.DialTo(fast, net.JoinHostPort(host, strconv.Itoa(l.Addr().(*net.TCPAddr).Port)))
				if require.Equal(t, servesIPv4, err == nil, "%s: %v", network, err); err == nil {
					c.Close()
				}
			}
		})
	}
}
