package sdpnet

import (
	"cmp"
	"encoding/json"

	"github.com/sdpnet/sdpnet/internal/status"
)

// Stats are the totals of this process. The JSON form suits expvar.
type Stats struct {
	Listeners int `json:"listeners"` // open now

	// Conns counts the open connections, other than plain TCP ones. SHMConns and
	// RDMAConns count those of them that have a direction on that path now.
	Conns     int `json:"conns"`
	SHMConns  int `json:"shm_conns"`
	RDMAConns int `json:"rdma_conns"`

	// Opened counts the closed ones too. SHMOpened and RDMAOpened count those that
	// have used that path, which a short connection on "tcp" never does.
	Opened     uint64 `json:"opened"`
	SHMOpened  uint64 `json:"shm_opened"`
	RDMAOpened uint64 `json:"rdma_opened"`

	Fallbacks uint64 `json:"fallbacks"` // dials that ended on a kernel socket

	// StayedOnTCP counts a dialed or accepted connection once, as soon as it is known
	// to stay: when it is made, when its first attempt at a link fails, or when it
	// is closed without having moved. After a failed attempt it may yet move up.
	StayedOnTCP CauseCounts `json:"stayed_on_tcp"`

	// MovedUp and MovedDown count the moves of streams from TCP and back to it.
	MovedUp   uint64      `json:"moved_up"`
	MovedDown CauseCounts `json:"moved_down"`

	// Paths and Counters sum the connections that Opened counts. Paths has their
	// bytes by the path that they took, and Counters has them all together.
	Paths    Paths    `json:"paths"`
	Counters Counters `json:"counters"`

	BufferedBytes int64  `json:"buffered_bytes"` // unread data on the heap, now
	PinnedBytes   int64  `json:"pinned_bytes"`   // registered with RDMA adapters, now
	Registrations uint64 `json:"registrations"`  // of memory with RDMA adapters
}

// CauseCounts counts events by their causes. A cause is a sentence for people to
// read, and may be reworded in a later version. A process keeps 64 different ones
// apart, and counts the rest as "other causes".
//
// Equal counts compare equal with ==. The JSON form is an object of counts.
type CauseCounts struct {
	encoded string // the JSON form, or empty for no counts
}

func newCauseCounts(counts map[string]uint64) CauseCounts {
	if len(counts) == 0 {
		return CauseCounts{}
	}
	encoded, _ := json.Marshal(counts) // cannot fail, and sorts the keys
	return CauseCounts{string(encoded)}
}

// Map returns the count of each cause, in a new map.
func (c CauseCounts) Map() map[string]uint64 {
	var counts map[string]uint64
	_ = json.Unmarshal([]byte(c.String()), &counts) // newCauseCounts made it
	return counts
}

// Total returns the sum over all causes.
func (c CauseCounts) Total() (total uint64) {
	for _, n := range c.Map() {
		total += n
	}
	return total
}

// String returns the JSON form.
func (c CauseCounts) String() string { return cmp.Or(c.encoded, "{}") }

// MarshalJSON returns an object that has the count of each cause.
func (c CauseCounts) MarshalJSON() ([]byte, error) { return []byte(c.String()), nil }

// UnmarshalJSON reads what MarshalJSON returns.
func (c *CauseCounts) UnmarshalJSON(text []byte) error {
	var counts map[string]uint64
	err := json.Unmarshal(text, &counts)
	*c = newCauseCounts(counts)
	return err
}

// ReadStats returns the totals. In a program that sdpgo has built, they include
// package net's connections. It visits every open connection, but holds up no
// open or close, and the data path pays nothing for it.
func ReadStats() Stats {
	s := status.ReadStats()
	return Stats{
		Listeners: s.Listeners, Conns: s.Conns, SHMConns: s.SHMConns, RDMAConns: s.RDMAConns,
		Opened: s.Opened, SHMOpened: s.SHMOpened, RDMAOpened: s.RDMAOpened, Fallbacks: s.Fallbacks,
		StayedOnTCP: newCauseCounts(s.StayedOnTCP), MovedUp: s.MovedUp, MovedDown: newCauseCounts(s.MovedDown),
		Paths: pathsFrom(s.Paths), Counters: Counters(s.Counters),
		BufferedBytes: s.BufferedBytes, PinnedBytes: s.PinnedBytes, Registrations: s.Registrations,
	}
}
