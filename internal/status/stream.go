package status

import (
	"encoding/json"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
)

// A Source is a connection, open or closed. Its methods may be called from any
// goroutine.
type Source interface {
	// Status may ask the kernel why the stream is on TCP.
	Status() Stream

	// Traffic makes no system call, since every Close pays for it.
	Traffic() Traffic

	// Unread counts the bytes that have arrived and wait for a Read.
	Unread() int
}

// Anchored is a Source whose stream can change its path.
type Anchored interface {
	Source

	// SetDown(true) sends both directions to TCP, with no byte lost, and keeps them
	// there until SetDown(false). It does not wait for the peer or for a call that is
	// blocked. It may be repeated, and may come after Close.
	SetDown(down bool)
}

// Stream says where a stream is, and how it came there.
type Stream struct {
	// Chosen is the path that the stream is on, or will move to.
	Chosen config.Transport

	// Offered is the path that it would have if nothing stood in the way, and Why
	// is what does. Why is nil if Chosen is Offered.
	Offered config.Transport
	Why     error

	Adapter string // of the last RDMA link
	Moves   []Move // the latest, oldest first

	Traffic
}

// Traffic says where a stream's directions are now, and what they have carried.
type Traffic struct {
	Sending, Receiving config.Transport
	Paths              Paths

	// Counters sum the stream's links, but their byte counts include the anchor's.
	Counters Counters
}

// Move is a stream's change of path.
type Move struct {
	Time  time.Time        `json:"time"`
	To    config.Transport `json:"to"`
	Cause string           `json:"cause"`
}

// Paths counts a program's bytes by the path that they took.
type Paths [config.Transports]PathBytes

// PathBytes counts the bytes on one path.
type PathBytes struct {
	Sent     uint64 `json:"sent"`
	Received uint64 `json:"received"`
}

// Total is the sum of both directions.
func (b PathBytes) Total() uint64 { return b.Sent + b.Received }

func (p *Paths) add(more Paths) {
	for t, b := range more {
		p[t].Sent += b.Sent
		p[t].Received += b.Received
	}
}

// namedPaths is the JSON form of Paths.
type namedPaths struct {
	TCP  *PathBytes `json:"tcp"`
	SHM  *PathBytes `json:"shm"`
	RDMA *PathBytes `json:"rdma"`
}

func (p *Paths) named() *namedPaths {
	return &namedPaths{&p[config.TCP], &p[config.SHM], &p[config.RDMA]}
}

// MarshalJSON returns an object that has a member for each path.
func (p Paths) MarshalJSON() ([]byte, error) { return json.Marshal(p.named()) }

// UnmarshalJSON reads what MarshalJSON returns.
func (p *Paths) UnmarshalJSON(text []byte) error { return json.Unmarshal(text, p.named()) }

// Direct is the Source of a connection that has no anchor, and so only one path.
type Direct struct {
	Transport config.Transport
	Conn      interface {
		Counters() Counters
		Unread() int
	}
}

// Status implements Source.
func (d Direct) Status() Stream {
	return Stream{Chosen: d.Transport, Offered: d.Transport, Traffic: d.Traffic()}
}

// Traffic implements Source.
func (d Direct) Traffic() Traffic {
	t := Traffic{Sending: d.Transport, Receiving: d.Transport, Counters: d.Conn.Counters()}
	t.Paths[d.Transport] = PathBytes{t.Counters.BytesSent, t.Counters.BytesReceived}
	return t
}

// Unread implements Source.
func (d Direct) Unread() int { return d.Conn.Unread() }
