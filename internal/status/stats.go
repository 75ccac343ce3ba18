package status

import (
	"maps"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/physreg"
)

// Stats are the totals of a process. The root package's Stats documents the fields,
// and has the same JSON form.
type Stats struct {
	Listeners int `json:"listeners"`
	Conns     int `json:"conns"`
	SHMConns  int `json:"shm_conns"`
	RDMAConns int `json:"rdma_conns"`

	Opened     uint64 `json:"opened"`
	SHMOpened  uint64 `json:"shm_opened"`
	RDMAOpened uint64 `json:"rdma_opened"`
	Fallbacks  uint64 `json:"fallbacks"`

	StayedOnTCP map[string]uint64 `json:"stayed_on_tcp"`
	MovedUp     uint64            `json:"moved_up"`
	MovedDown   map[string]uint64 `json:"moved_down"`

	Paths    Paths    `json:"paths"`
	Counters Counters `json:"counters"`

	BufferedBytes int64  `json:"buffered_bytes"`
	PinnedBytes   int64  `json:"pinned_bytes"`
	Registrations uint64 `json:"registrations"`
}

// totals sum some connections.
type totals struct {
	opened   uint64
	used     [config.Transports]uint64 // connections that have been on each fast path
	paths    Paths
	counters Counters
}

// count adds one connection. Being offered a fast path is not using it.
func (t *totals) count(r *ConnRecord, traffic Traffic) {
	t.opened++
	if r.anchored == nil || traffic.Paths[r.Transport].Total() > 0 {
		t.used[r.Transport]++
	}
	t.paths.add(traffic.Paths)
	t.counters.Add(traffic.Counters)
}

func (t *totals) add(more totals) {
	t.opened += more.opened
	for transport, n := range more.used {
		t.used[transport] += n
	}
	t.paths.add(more.paths)
	t.counters.Add(more.counters)
}

// ReadStats returns the process's totals.
func ReadStats() Stats { return answer(request{OnlyStats: true}).Stats }

func ownStats() Stats {
	var all totals
	var now [config.Transports]int
	closed := walk(func(r *ConnRecord) {
		traffic := r.Source.Traffic()
		all.count(r, traffic)
		if traffic.on(r.Transport) {
			now[r.Transport]++
		}
	})
	open := int(all.opened)
	all.add(closed)
	pinned, registrations := physreg.Totals()
	return Stats{
		Listeners: len(listeners()), Conns: open, SHMConns: now[config.SHM], RDMAConns: now[config.RDMA],
		Opened: all.opened, SHMOpened: all.used[config.SHM], RDMAOpened: all.used[config.RDMA], Fallbacks: Fallbacks.Load(),
		StayedOnTCP: StayedOnTCP.Counts(), MovedUp: MovedUp.Load(), MovedDown: MovedDown.Counts(),
		Paths: all.paths, Counters: all.counters,
		BufferedBytes: Buffered.Load(), PinnedBytes: pinned, Registrations: registrations,
	}
}

// plus returns the sum of both.
func (s Stats) plus(o Stats) Stats {
	s.Listeners += o.Listeners
	s.Conns += o.Conns
	s.SHMConns += o.SHMConns
	s.RDMAConns += o.RDMAConns
	s.Opened += o.Opened
	s.SHMOpened += o.SHMOpened
	s.RDMAOpened += o.RDMAOpened
	s.Fallbacks += o.Fallbacks
	s.StayedOnTCP = addCounts(s.StayedOnTCP, o.StayedOnTCP)
	s.MovedUp += o.MovedUp
	s.MovedDown = addCounts(s.MovedDown, o.MovedDown)
	s.Paths.add(o.Paths)
	s.Counters.Add(o.Counters)
	s.BufferedBytes += o.BufferedBytes
	s.PinnedBytes += o.PinnedBytes
	s.Registrations += o.Registrations
	return s
}

func addCounts(a, b map[string]uint64) map[string]uint64 {
	sum := map[string]uint64{}
	maps.Copy(sum, a)
	for cause, n := range b {
		sum[cause] += n
	}
	return sum
}

// on reports whether either direction is on that path.
func (t Traffic) on(path config.Transport) bool { return t.Sending == path || t.Receiving == path }
