package sdpnet

import (
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/sdpnet/sdpnet/internal/inspect"
	"github.com/sdpnet/sdpnet/internal/meter"
	"github.com/sdpnet/sdpnet/physreg"
)

// Info says which path a connection took, why, and what it has carried.
type Info struct {
	Transport Transport `json:"transport"`

	// PassedOver says why each faster transport was not used. It is empty for a
	// connection that this package did not make.
	PassedOver []*PathError `json:"passed_over,omitempty"`

	// Counters are zero unless Transport is SHM or RDMA.
	Counters Counters `json:"counters"`
}

// Counters describe the traffic of a connection, or of a process.
type Counters struct {
	BytesSent        uint64 `json:"bytes_sent"`
	BytesReceived    uint64 `json:"bytes_received"`    // that the program has read
	MessagesSent     uint64 `json:"messages_sent"`     // control messages included
	MessagesReceived uint64 `json:"messages_received"` // likewise
	CreditStalls     uint64 `json:"credit_stalls"`     // times that a Write waited for the peer
	Wakeups          uint64 `json:"wakeups"`           // times that a parked Read or Write was woken
	BytesNotCopied   uint64 `json:"bytes_not_copied"`  // sent or received by zero copy
	MemoryHeld       int64  `json:"memory_held"`       // bytes of link buffers and unread data, now
}

// InfoOf describes c, also after Close. It sees through wrappers as
// [TransportOf] does.
func InfoOf(c net.Conn) Info {
	info := Info{Transport: TransportOf(c)}
	var m misses
	switch c := unwrap(c).(type) {
	case *conn:
		m[SHM] = c.shmMiss
		info.Counters = Counters(c.stream.Counters())
	case *net.TCPConn:
		m = recall(c)
	case *net.UnixConn:
		m = recall(c)
	}
	info.PassedOver = m.list(fastTransports)
	return info
}

// Stats are the totals of this process. The JSON form suits expvar.
type Stats struct {
	Listeners int `json:"listeners"`  // open now
	SHMConns  int `json:"shm_conns"`  // open now
	RDMAConns int `json:"rdma_conns"` // open now

	SHMOpened  uint64 `json:"shm_opened"`
	RDMAOpened uint64 `json:"rdma_opened"`
	Fallbacks  uint64 `json:"fallbacks"` // dials that ended on a kernel socket

	// Counters sums the fast connections, closed ones included.
	Counters Counters `json:"counters"`

	BufferedBytes int64  `json:"buffered_bytes"` // unread data on the heap, now
	PinnedBytes   int64  `json:"pinned_bytes"`   // registered with RDMA adapters, now
	Registrations uint64 `json:"registrations"`  // of memory with RDMA adapters
}

var fallbacks atomic.Uint64

// ReadStats returns the totals. It visits every open connection, and the data
// path pays nothing for it.
func ReadStats() Stats {
	t := inspect.Sum()
	pinned, registrations := physreg.Totals()
	return Stats{
		Listeners: t.Listeners, SHMConns: t.SHMConns, RDMAConns: t.RDMAConns,
		SHMOpened: t.SHMOpened, RDMAOpened: t.RDMAOpened, Fallbacks: fallbacks.Load(),
		Counters:      Counters(t.Counters),
		BufferedBytes: meter.Buffered.Load(),
		PinnedBytes:   pinned,
		Registrations: registrations,
	}
}

// reasons maps a weak pointer to a kernel connection to its *misses. A fallback
// is package net's own type, so it has nowhere to keep them.
var reasons sync.Map

func remember(c net.Conn, m *misses) {
	switch c := c.(type) {
	case *net.TCPConn:
		rememberFor(c, m)
	case *net.UnixConn:
		rememberFor(c, m)
	}
}

func rememberFor[T any](c *T, m *misses) {
	key := weak.Make(c)
	reasons.Store(key, m)
	runtime.AddCleanup(c, func(key weak.Pointer[T]) { reasons.Delete(key) }, key)
}

func recall[T any](c *T) misses {
	if m, ok := reasons.Load(weak.Make(c)); ok {
		return *m.(*misses)
	}
	return misses{}
}
