package inspect

import (
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/host"

	"github.com/sdpnet/sdpnet/internal/meter"
	"github.com/sdpnet/sdpnet/internal/setup"
)

type fixedCounters meter.Counters

func (c fixedCounters) Counters() meter.Counters { return meter.Counters(c) }

func addConn(sent uint64) *ConnRecord {
	r := &ConnRecord{
		Transport: setup.SHM,
		Source:    fixedCounters{BytesSent: sent, MemoryHeld: 1},
		Local:     netip.MustParseAddrPort("127.0.0.1:1"), Remote: netip.MustParseAddrPort("127.0.0.1:2"),
	}
	r.Add()
	return r
}

func TestTotalsKeepClosedConnectionsButNotTheirMemory(t *testing.T) {
	before := Sum()
	records := []*ConnRecord{addConn(1), addConn(10), addConn(100)}
	for closed, i := range []int{1, 2, 0} { // the middle, the head, the last
		records[i].Remove()
		now := Sum()
		require.Equal(t, 2-closed, now.SHMConns)
		require.EqualValues(t, 2-closed, now.Counters.MemoryHeld)
		require.Equal(t, before.SHMOpened+3, now.SHMOpened)
		require.Equal(t, before.Counters.BytesSent+111, now.Counters.BytesSent)
	}
}

func TestServerAnswersWhileThereIsSomethingToList(t *testing.T) {
	r := addConn(7)
	registry.mu.Lock()
	name := registry.server.l.Addr().String()
	registry.mu.Unlock()
	names, err := serverNames()
	require.NoError(t, err)
	require.Contains(t, names, name)

	p, err := query(t.Context(), name)
	require.NoError(t, err)
	require.Equal(t, os.Getpid(), p.PID)
	require.Equal(t, []Conn{{Transport: "shm", Local: "127.0.0.1:1", Remote: "127.0.0.1:2", Counters: r.Source.Counters()}}, p.Conns)

	r.Remove()
	require.Eventually(t, func() bool {
		_, err := query(t.Context(), name)
		return err != nil
	}, time.Minute, 50*time.Millisecond)
}

func TestServerThatOneReadingSkipsIsFound(t *testing.T) {
	const row = "0000000000000000: 00000002 00000000 00010000 0001 01 4242 "
	rows := []string{row + namePrefix + "a\n", row + namePrefix + "b\n", row + "@other\n"}
	readings := 0
	names, err := namesIn(func() ([]byte, error) {
		readings++
		return []byte(rows[readings%2] + rows[2]), nil
	})
	require.NoError(t, err)
	require.Equal(t, []string{namePrefix + "a", namePrefix + "b"}, names)
}

func TestOnlyRootAndOurUserMayRead(t *testing.T) {
	require.True(t, host.IsOwnerOrRoot(0))
	require.True(t, host.IsOwnerOrRoot(uint32(os.Geteuid())))
	require.False(t, host.IsOwnerOrRoot(uint32(os.Geteuid()+1)))
}
