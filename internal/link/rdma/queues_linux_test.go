package rdma_test

import (
	"fmt"
	"io"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

var (
	own    = config.Config{}
	shared = config.Config{SharedReceiveQueue: true}
)

func pretend(change func(*verbs.DeviceAttr)) func(*testing.T) {
	return func(t *testing.T) { rdma.Pretend(t, change) }
}

var smallSharedQueue = pretend(func(a *verbs.DeviceAttr) { a.MaxSRQWR = rdma.SRQStart })

// hoard makes three links take 20 shared buffers each, and keep them.
func hoard(t *testing.T) {
	for i := range 3 {
		from, to := barePair(t, own, shared)
		for j := range 20 {
			pass(t, from, to, fmt.Sprint(i, j))
		}
	}
}

func TestRDMASharedQueueRefillsAtLowWater(t *testing.T) {
	begin(t, needSharedQueue)
	barePair(t, own, shared)
	total, _ := rdma.SharedBuffers()
	require.Equal(t, rdma.SRQStart, total)
	hoard(t)
	until(t, "the refill", func() bool { total, _ = rdma.SharedBuffers(); return total == 2*rdma.SRQStart })
}

func TestRDMASharedQueueKeepsUpWithItsLinks(t *testing.T) {
	begin(t, needSharedQueue)
	addr, _ := listenBare(t, anyPort(t))
	for range rdma.SRQStart + 1 {
		linkTo(t, addr, shared)
	}
	total, _ := rdma.SharedBuffers()
	assert.Equal(t, 2*rdma.SRQStart, total)
}

func TestRDMAHoardersCannotEmptySharedQueue(t *testing.T) {
	begin(t, needSharedQueue, smallSharedQueue)
	hoard(t)
	hoard(t)
	total, lent := rdma.SharedBuffers()
	assert.Equal(t, [2]int{rdma.SRQStart, rdma.SRQStart * 7 / 8}, [2]int{total, lent})
}

func TestRDMAStalledConnectionsStarveNoOther(t *testing.T) {
	t.Setenv("SDPNET_SRQ", "1")
	begin(t, needSharedQueue, smallSharedQueue)
	const size = 768 << 10
	var readers []io.Reader
	var writers []*testnet.Call
	for id := range uint32(5) {
		w, r := testnet.Pair(t, "rdma")
		require.NoError(t, r.SetReadBuffer(1))
		readers = append(readers, r)
		writers = append(writers, testnet.Go(func() error { return (&testnet.Stream{ID: id}).Send(w, size, 16<<10) }))
	}
	roundTrip(t, echoing(t), 1<<20)
	total, _ := rdma.SharedBuffers()
	require.Equal(t, rdma.SRQStart, total)
	for id, r := range readers {
		writers[id].Blocked(t)
		require.NoError(t, testnet.Do(t, func() error { return (&testnet.Stream{ID: uint32(id)}).Receive(r, size, size) }))
		require.NoError(t, writers[id].Wait(t))
	}
}

func TestRDMAWithoutSharedQueue(t *testing.T) {
	for name, change := range map[string]func(*verbs.DeviceAttr){
		"none":  func(a *verbs.DeviceAttr) { a.MaxSRQ = 0 },
		"iWARP": func(a *verbs.DeviceAttr) { a.IWARP = true },
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("SDPNET_SRQ", "1")
			begin(t, pretend(change))
			w, r := testnet.Pair(t, "rdma")
			total, _ := rdma.SharedBuffers()
			assert.Zero(t, total)
			const size = 200_000
			require.NoError(t, new(testnet.Stream).Send(w, size, size))
			require.NoError(t, w.Close())
			var got testnet.Stream
			require.Equal(t, io.EOF, got.Drain(r))
			assert.EqualValues(t, size, got.Offset)
		})
	}
}

func TestRDMABadSenderLosesItsOwnLink(t *testing.T) {
	begin(t, needSharedQueue)
	from, to := barePair(t, own, shared)

	flooder, flooded := barePair(t, own, shared)
	for range rdma.RecvDepth + 1 {
		send(t, flooder, "more")
	}
	assert.ErrorIs(t, end(t, flooded), syscall.EPROTO)
	assert.ErrorIs(t, end(t, flooder), syscall.ECONNRESET)

	for _, cfg := range []config.Config{own, shared} {
		sender, receiver := barePair(t, own, cfg)
		send(t, sender, strings.Repeat("x", receiver.RecvSize()+1))
		_, err := next(t, receiver)
		assert.ErrorIs(t, err, syscall.ECONNRESET)
		assert.ErrorIs(t, end(t, sender), syscall.ECONNRESET)
	}
	pass(t, from, to, "unharmed")
}

// Connections join while another one keeps completions in the queue.
func TestRDMACompletionQueuesGrow(t *testing.T) {
	mellanox := func(a *verbs.DeviceAttr) { a.Vendor = rdma.Mellanox }
	for name, c := range map[string]struct {
		change func(*verbs.DeviceAttr)
		refuse bool
		tries  int32 // of the resizes that are refused
		sizes  []int
	}{
		"resized":      {change: mellanox, sizes: []int{4095}},
		"resize fails": {change: mellanox, refuse: true, tries: 2, sizes: []int{511, 1023, 2047}},
		"unsafe":       {change: func(*verbs.DeviceAttr) {}, refuse: true, sizes: []int{511, 1023, 2047}},
		"device limit": {change: func(a *verbs.DeviceAttr) { a.Vendor, a.MaxCQE = rdma.Mellanox, 1500 }, sizes: []int{1500, 1023}},
	} {
		t.Run(name, func(t *testing.T) {
			var tries atomic.Int32
			begin(t, needSoftRoCE, pretend(c.change), pretend(func(a *verbs.DeviceAttr) { a.Vectors = 1 }), func(t *testing.T) {
				if c.refuse {
					rdma.RefuseResize(t, &tries)
				}
			})
			busy := echoing(t)
			require.Equal(t, []int{rdma.CQStart}, rdma.QueueSizes())
			var stop atomic.Bool
			traffic := testnet.Go(func() (err error) {
				for id := uint32(0); err == nil && !stop.Load(); id++ {
					err = testnet.RoundTrip(busy, id, 500)
				}
				return err
			})
			for range 12 {
				roundTrip(t, echoing(t), 3000)
			}
			stop.Store(true)
			require.NoError(t, traffic.Wait(t))
			assert.Equal(t, c.sizes, rdma.QueueSizes())
			assert.Equal(t, c.tries, tries.Load())
		})
	}
}

func TestRDMALinksAreSpreadOverQueues(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	begin(t, pretend(func(a *verbs.DeviceAttr) { a.Vectors = 3 }))
	for range 3 {
		roundTrip(t, echoing(t), 3000)
	}
	assert.Equal(t, []int{2, 2, 2}, rdma.QueueMembers())
}

// The device itself reports this one.
func TestRDMAOverrunQueueEndsItsLinks(t *testing.T) {
	begin(t, needSoftRoCE, pretend(func(a *verbs.DeviceAttr) { a.Vectors = 1 }))
	from, to := barePair(t, own, own)
	bystander, _ := barePair(t, own, own)
	to.Choke(t, func(broken func() bool) {
		for range rdma.RecvDepth {
			if b := from.Reserve(1); b != nil {
				from.Commit(1, false)
			}
		}
		until(t, "the device's event", broken)
	})
	assert.ErrorContains(t, end(t, bystander), "a shared RDMA queue failed")
	assert.Error(t, end(t, to))
	roundTrip(t, echoing(t), 100)
}

// Soft-RoCE cannot be made to report these, so the test does.
func TestRDMAEventsReachTheLinksThatTheyHit(t *testing.T) {
	for _, c := range []struct {
		kind            verbs.AsyncType
		want            string
		sharers, others bool // whether they end too
	}{
		{verbs.QPFatal, "queue pair failed", false, false},
		{verbs.QPAccessError, "no right to", false, false},
		{verbs.SRQError, "shared RDMA queue failed", true, false},
		{verbs.DeviceFatal, "device failed", true, true},
	} {
		t.Run(c.want, func(t *testing.T) {
			begin(t, needSharedQueue)
			peer, hit := barePair(t, own, shared)
			sharerPeer, sharer := barePair(t, own, shared)
			otherPeer, other := barePair(t, own, own)
			hit.Inject(c.kind)
			hitErr, peerErr := end(t, hit), end(t, peer)
			// When both ends fail together, one may hear of the other's end first.
			assert.Contains(t, fmt.Sprint(hitErr, peerErr), c.want)
			for ends, pair := range map[*bool][2]*rdma.Link{&c.sharers: {sharerPeer, sharer}, &c.others: {otherPeer, other}} {
				if *ends {
					assert.Contains(t, fmt.Sprint(end(t, pair[0]), end(t, pair[1])), c.want)
				} else {
					pass(t, pair[0], pair[1], "unharmed")
				}
			}
		})
	}
}
