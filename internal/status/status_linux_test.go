package status

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

func addConn(sent uint64) *ConnRecord {
	r := &ConnRecord{
		Transport: config.SHM,
		Source:    Direct{config.SHM, fixedCounters{BytesSent: sent, MemoryHeld: 1}},
		Local:     netip.MustParseAddrPort("127.0.0.1:1"), Remote: netip.MustParseAddrPort("127.0.0.1:2"),
	}
	r.Add()
	return r
}

func TestTotalsKeepClosedConnectionsButNotTheirMemory(t *testing.T) {
	before := ReadStats()
	records := []*ConnRecord{addConn(1), addConn(10), addConn(100)}
	for closed, i := range []int{1, 2, 0} { // the middle, the head, the last
		records[i].Remove()
		now := ReadStats()
		require.Equal(t, 2-closed, now.SHMConns)
		require.EqualValues(t, 2-closed, now.Counters.MemoryHeld)
		require.Equal(t, before.SHMOpened+3, now.SHMOpened)
		require.Equal(t, before.Counters.BytesSent+111, now.Counters.BytesSent)
	}
}

type stuckSource struct{ entered, release chan struct{} }

func (stuckSource) Unread() int { return 0 }

func (s stuckSource) Counters() Counters {
	select {
	case s.entered <- struct{}{}:
		<-s.release
	case <-s.release:
	}
	return Counters{}
}

func TestOpensAndClosesGoOnDuringASum(t *testing.T) {
	source := stuckSource{make(chan struct{}), make(chan struct{})}
	stuck := &ConnRecord{Source: Direct{config.SHM, source}, Transport: config.SHM}
	stuck.Add()
	summed := make(chan Stats)
	go func() { summed <- ReadStats() }()
	<-source.entered
	before := walk(func(*ConnRecord) {})
	var records []*ConnRecord
	for range 1000 { // some in every shard
		records = append(records, addConn(1))
	}
	for _, r := range records {
		r.Remove()
	}
	close(source.release)
	require.EqualValues(t, 1, (<-summed).SHMConns)
	stuck.Remove()
	require.Equal(t, before.counters.BytesSent+1000, ReadStats().Counters.BytesSent)
	require.Zero(t, ReadStats().SHMConns)
}

func TestTallyIsBounded(t *testing.T) {
	var tally Tally
	for i := range 1000 {
		tally.Add(Cause{fmt.Sprint(i % 100), "none"})
	}
	counts := tally.Counts()
	require.Len(t, counts, maxCauses+1)
	require.EqualValues(t, 10, counts["shm: 0; rdma: none"])
	require.EqualValues(t, 10*(100-maxCauses), counts[otherCauses])
}

func TestServerAnswersWhileThereIsSomethingToList(t *testing.T) {
	r := addConn(7)
	registry.mu.Lock()
	settle()
	registry.mu.Unlock()
	ours := func() []Process {
		found, err := Ask(t.Context(), Query{Process: fmt.Sprint(os.Getpid())})
		require.NoError(t, err)
		return found
	}
	found := ours()
	require.Len(t, found, 1)
	p := found[0]
	require.Equal(t, os.Getpid(), p.PID)
	require.Equal(t, []Conn{{
		Transport: config.SHM, Sending: config.SHM, Receiving: config.SHM, Local: "127.0.0.1:1", Remote: "127.0.0.1:2",
		Paths: Paths{config.SHM: {Sent: 7}}, Counters: Counters{BytesSent: 7, MemoryHeld: 1},
	}}, p.Conns)

	r.Remove()
	require.Eventually(t, func() bool { return len(ours()) == 0 }, time.Minute, 50*time.Millisecond)
}

func TestServersThatLieOrAreSilent(t *testing.T) {
	ask := func(report string) Process {
		l, err := net.Listen("unix", fmt.Sprint("@sdpnet-test/", os.Getpid()))
		require.NoError(t, err)
		defer l.Close()
		c, err := dial(l.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		server, err := l.Accept()
		require.NoError(t, err)
		defer server.Close()
		_, err = server.Write([]byte(report))
		require.NoError(t, err)
		p, err := Query{}.put(t.Context(), c)
		require.NoError(t, err)
		return p
	}
	p := ask(`{"pid":1,"uid":9,"command":"liar","listeners":[],"conns":[{"transport":"rdma","local":"a","remote":"b"}]}`)
	require.Equal(t, Identity{PID: os.Getpid(), UID: os.Geteuid(), Command: "liar"}, p.Identity)
	require.Equal(t, Silent, ask("").State)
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
