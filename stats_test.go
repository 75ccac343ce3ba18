//go:build linux

package sdpnet_test

import (
	"encoding/json"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestShortConnectionsDoNotCountForAFastPath(t *testing.T) {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	before := sdpnet.ReadStats()
	for range 10 {
		client, err := sdpnet.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		server, err := l.Accept()
		require.NoError(t, err)
		_, err = client.Write([]byte("hello"))
		require.NoError(t, err)
		_, err = io.ReadFull(server, make([]byte, 5))
		require.NoError(t, err)
		assert.LessOrEqual(t, sdpnet.ReadStats().SHMConns, before.SHMConns)
		client.Close()
		server.Close()
	}
	now := sdpnet.ReadStats()
	assert.Equal(t, before.Opened+20, now.Opened)
	assert.Equal(t, before.SHMOpened, now.SHMOpened)
	assert.Equal(t, before.Paths.SHM, now.Paths.SHM)
	assert.Equal(t, sdpnet.PathBytes{Sent: before.Paths.TCP.Sent + 50, Received: before.Paths.TCP.Received + 50}, now.Paths.TCP)
}

func TestStatsCountCauses(t *testing.T) {
	type (
		listen func(network, address string) (net.Listener, error)
		dial   func(network, address string) (net.Conn, error)
	)
	connect := func(listen listen, dial dial) (client, server net.Conn) {
		l, err := listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		client, err = dial("tcp", l.Addr().String())
		require.NoError(t, err)
		server, err = l.Accept()
		require.NoError(t, err)
		t.Cleanup(func() { client.Close(); server.Close() })
		return client, server
	}
	before := sdpnet.ReadStats()
	grown := func(of func(sdpnet.Stats) sdpnet.CauseCounts, words string) (n uint64) {
		for cause, count := range of(sdpnet.ReadStats()).Map() {
			if strings.Contains(cause, words) {
				n += count - of(before).Map()[cause]
			}
		}
		return n
	}
	stayed := func(s sdpnet.Stats) sdpnet.CauseCounts { return s.StayedOnTCP }

	connect(net.Listen, sdpnet.Dial)
	assert.EqualValues(t, 1, grown(stayed, "the listener does not offer shared memory"))
	connect(sdpnet.Listen, net.Dial)
	assert.EqualValues(t, 1, grown(stayed, "the peer dialed without it"))
	client, server := connect(sdpnet.Listen, sdpnet.Dial)
	client.Close()
	server.Close()
	assert.EqualValues(t, 2, grown(stayed, "before a link would have paid"))

	client, server = connect(sdpnet.Listen, sdpnet.Dial)
	go func() { _, _ = io.Copy(server, struct{ io.Reader }{server}) }()
	for end, b := time.Now().Add(testenv.Patience()), []byte{0}; sdpnet.InfoOf(client).Receiving != sdpnet.SHM; {
		require.True(t, time.Now().Before(end), "the stream did not move")
		_, err := client.Write(b)
		require.NoError(t, err)
		_, err = client.Read(b)
		require.NoError(t, err)
	}
	assert.Equal(t, before.MovedUp+2, sdpnet.ReadStats().MovedUp)
	f, err := client.(interface{ File() (*os.File, error) }).File()
	require.NoError(t, err)
	f.Close()
	moves := sdpnet.InfoOf(client).Moves
	require.Equal(t, sdpnet.TCP, moves[len(moves)-1].To)
	assert.NotZero(t, grown(func(s sdpnet.Stats) sdpnet.CauseCounts { return s.MovedDown }, moves[len(moves)-1].Cause))
	client.Close()
	assert.EqualValues(t, 4, grown(stayed, ""), "a stream that has moved did not stay")

	now, again := sdpnet.ReadStats(), sdpnet.Stats{}
	text, err := json.Marshal(now)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &again))
	assert.True(t, now == again, "%v is not %v", now, again)
	assert.Equal(t, before.StayedOnTCP.Total()+4, again.StayedOnTCP.Total())
}
