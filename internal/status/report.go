package status

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"
)

// Identity says which process a report is about.
type Identity struct {
	PID     int    `json:"pid"` // 0 if it is in another PID namespace
	UID     int    `json:"uid"`
	Command string `json:"command"`

	// Namespace is the inode of its network namespace, or 0 for the caller's.
	Namespace uint64 `json:"net_namespace,omitempty"`

	// State is empty if the process answered.
	State State `json:"state,omitempty"`
}

// A State says why a process gave no report.
type State string

// The states.
const (
	Stopped State = "stopped"
	Silent  State = "not answering"
)

// Process is one process's report.
type Process struct {
	Identity
	Listeners []Listener `json:"listeners"`
	Conns     []Conn     `json:"conns"`

	// Bytes counts what its fast connections, closed ones included, have sent and
	// received. The first release leaves it out.
	Bytes PathBytes `json:"bytes"`

	// Stats is the root package's Stats. The first release leaves it out.
	Stats json.RawMessage `json:"stats,omitempty"`
}

// PathBytes counts bytes by their path.
type PathBytes struct {
	TCP  uint64 `json:"tcp"`
	SHM  uint64 `json:"shm"`
	RDMA uint64 `json:"rdma"`
}

func (b *PathBytes) add(more PathBytes) {
	b.TCP += more.TCP
	b.SHM += more.SHM
	b.RDMA += more.RDMA
}

// pathBytes splits the bytes in c, which are r's latest counters.
func (r *ConnRecord) pathBytes(c Counters) (b PathBytes) {
	all := c.BytesSent + c.BytesReceived
	if anchored, ok := r.Source.(interface{ AnchorBytes() uint64 }); ok {
		b.TCP = min(anchored.AnchorBytes(), all)
	}
	if r.Transport.Remote() {
		b.RDMA = all - b.TCP
	} else {
		b.SHM = all - b.TCP
	}
	return b
}

// Listener describes a listener.
type Listener struct {
	Addr       string   `json:"addr"`
	Transports []string `json:"transports"`
	Queued     int      `json:"queued"` // connections not yet accepted

	// PassedOver says why it does not serve each of the other fast transports.
	PassedOver map[string]Reason `json:"passed_over,omitempty"`
}

// Reason is why a transport is not used.
type Reason struct {
	Cause  string `json:"cause"`
	Remedy string `json:"remedy,omitempty"`
}

// Conn describes a connection.
type Conn struct {
	Transport string   `json:"transport"` // that it is on, or will move to
	Sending   string   `json:"sending"`   // where that direction is now
	Receiving string   `json:"receiving"`
	Adapter   string   `json:"adapter,omitempty"`
	Local     string   `json:"local"`
	Remote    string   `json:"remote"`
	Unread    *int     `json:"unread,omitempty"` // bytes; the first release leaves it out
	Why       string   `json:"why,omitempty"`    // what keeps it on TCP
	Moves     []Move   `json:"moves,omitempty"`
	Counters  Counters `json:"counters"`
}

// Move is a stream's change of path.
type Move struct {
	Time  time.Time `json:"time"`
	To    string    `json:"to"`
	Cause string    `json:"cause"`
}

// A Mover is a [ConnSource] whose stream can change its path.
type Mover interface {
	// Describe fills in all but the addresses.
	Describe() Conn
}

// ReadStats returns what goes in [Process.Stats]. The root package sets it.
var ReadStats = func() any { return nil }

func describe() Process {
	p := Process{Listeners: []Listener{}, Conns: []Conn{}}
	if len(os.Args) > 0 {
		p.Command = filepath.Base(os.Args[0])
	}
	p.Stats, _ = json.Marshal(ReadStats()) // it holds only numbers and text
	for _, r := range listeners() {
		p.Listeners = append(p.Listeners, r.Describe())
	}
	totals := walk(func(r *ConnRecord) {
		c := r.describe()
		p.Conns = append(p.Conns, c)
		p.Bytes.add(r.pathBytes(c.Counters))
	})
	p.Bytes.add(totals.closedBytes)
	return p
}

func (r *ConnRecord) describe() (c Conn) {
	if m, ok := r.Source.(Mover); ok {
		c = m.Describe()
	} else {
		t := r.Transport.String()
		c = Conn{Transport: t, Sending: t, Receiving: t, Unread: new(r.Source.Unread()), Counters: r.Source.Counters()}
	}
	c.Local, c.Remote = r.Local.String(), r.Remote.String()
	return c
}
