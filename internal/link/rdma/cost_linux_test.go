package rdma_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// carry sends n writes of size bytes, one at a time, and counts the messages.
func carry(t *testing.T, w, r sdpnet.Conn, n, size int) int {
	t.Helper()
	before := sdpnet.InfoOf(w).Counters.MessagesSent
	var out, in testnet.Stream
	require.NoError(t, testnet.Do(t, func() (err error) {
		for i := 0; i < n && err == nil; i++ {
			if err = out.Send(w, size, size); err == nil {
				err = in.Receive(r, size, size)
			}
		}
		return err
	}))
	return int(sdpnet.InfoOf(w).Counters.MessagesSent - before)
}

func TestRDMABuffersGrowWithTraffic(t *testing.T) {
	const size, small = 64 << 10, (rdma.RecvDepth + 1) * bufpool.MinSize
	held := func(c sdpnet.Conn) int { return int(sdpnet.InfoOf(c).Counters.MemoryHeld) }
	t.Run("within the budget", func(t *testing.T) {
		begin(t)
		w, r := testnet.Pair(t, "rdma")
		carry(t, w, r, 50, 1000)
		require.Equal(t, small, held(r))
		until(t, "one message for a write", func() bool { return carry(t, w, r, 1, size) == 1 })
		assert.Equal(t, rdma.RecvDepth*bufpool.MaxSize+bufpool.MinSize, held(r))
		until(t, "the idle sender to shrink", func() bool { return held(w) == small })
	})
	t.Run("no budget", func(t *testing.T) {
		t.Setenv("SDPNET_RDMA_BUFFER_MIB", "0")
		begin(t)
		w, r := testnet.Pair(t, "rdma")
		assert.Greater(t, carry(t, w, r, 4, size), 4*size/bufpool.MinSize)
		assert.Equal(t, [2]int{small, small}, [2]int{held(w), held(r)})
	})
}

func TestRDMAInlineLimit(t *testing.T) {
	begin(t, needSoftRoCE)
	inlined := func(from, to *rdma.Link, size int) bool {
		before := rdma.ReadCounters().InlineMessages
		pass(t, from, to, strings.Repeat("i", size))
		return rdma.ReadCounters().InlineMessages > before
	}
	// The last is more than the device takes.
	for _, c := range []struct{ ask, least, most int }{{-1, 0, 0}, {20, 20, 20}, {0, 32, 256}, {1 << 20, 32, 1024}} {
		from, to := barePair(t, config.Config{InlineLimit: c.ask}, own)
		got := from.Inline()
		t.Logf("asked for %d, got %d", c.ask, got)
		require.True(t, c.least <= got && got <= c.most)
		assert.True(t, got == 0 || inlined(from, to, got))
		assert.False(t, inlined(from, to, got+1))
	}

	l := testnet.Listen(t, "rdma")
	for limit, want := range map[int]uint64{-1: 0, 0: 1} {
		c, err := (&sdpnet.Dialer{Options: sdpnet.Options{InlineLimit: limit}}).Dial("rdma", l.Addr().String())
		require.NoError(t, err)
		r, before := testnet.Accept(t, l), rdma.ReadCounters().InlineMessages
		carry(t, c.(sdpnet.Conn), r, 1, 10)
		assert.Equal(t, want, rdma.ReadCounters().InlineMessages-before)
		defer c.Close()
	}
}

func TestRDMAWorkForEachMessage(t *testing.T) {
	begin(t)
	w, r := testnet.Pair(t, "rdma")
	before := rdma.ReadCounters()
	for range 160 {
		carry(t, w, r, 1, 10)
		carry(t, r, w, 1, 10)
	}
	after := rdma.ReadCounters()
	const probes = 4 // of keepalive, on a very slow machine
	assert.EqualValues(t, 320, after.Messages-before.Messages, "credits ride on the data")
	assert.InDelta(t, 320, after.Posts-before.Posts, probes, "and so do the receives")
	assert.InDelta(t, 320/16, after.SendCompletions-before.SendCompletions, 2+probes)
}

func TestRDMACopyingRegistersOnlyArenas(t *testing.T) {
	t.Setenv("SDPNET_ZEROCOPY", "off")
	begin(t, needSoftRoCE)
	before := sdpnet.ReadStats()
	w, r := testnet.Pair(t, "rdma")
	assert.Equal(t, before.Registrations+1, sdpnet.ReadStats().Registrations, "both ends fit in one arena")
	carry(t, w, r, 200, 1000)
	assert.Equal(t, before.Registrations+1, sdpnet.ReadStats().Registrations)

	// Growth takes two more arenas at most, and 17 buffers in flight another.
	carry(t, w, r, 100, 64<<10)
	after := sdpnet.ReadStats()
	assert.LessOrEqual(t, after.Registrations, before.Registrations+5)

	until(t, "the kernel's count to cover ours", func() bool {
		status, _ := os.ReadFile("/proc/self/status")
		_, rest, _ := strings.Cut(string(status), "VmPin:")
		var kib int64
		_, _ = fmt.Sscan(rest, &kib)
		ours := sdpnet.ReadStats().PinnedBytes
		return ours >= rdma.RecvDepth*bufpool.MaxSize && ours <= kib<<10
	})
}
