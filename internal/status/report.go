package status

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/sdpnet/sdpnet/internal/config"
)

// Identity says which process a report is about.
type Identity struct {
	PID     int    `json:"pid"` // 0 if it is in another PID namespace
	UID     int    `json:"uid"`
	Command string `json:"command"`

	// Version is that of the library. It is empty if the process did not say.
	Version string `json:"version,omitempty"`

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

	// Orders are those of an operator that still hold, oldest first.
	Orders []Order `json:"orders,omitempty"`

	// Outcome is set if the process was given an order, and has obeyed it.
	Outcome *Outcome `json:"outcome,omitempty"`

	// Bytes sums the two directions of Stats.Paths.
	Bytes PathTotals `json:"bytes"`

	Stats Stats `json:"stats,omitzero"`
}

// PathTotals counts the bytes of both directions by their path.
type PathTotals struct {
	TCP  uint64 `json:"tcp"`
	SHM  uint64 `json:"shm"`
	RDMA uint64 `json:"rdma"`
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
	Transport config.Transport `json:"transport"` // that it is on, or will move to
	Sending   config.Transport `json:"sending"`   // where that direction is now
	Receiving config.Transport `json:"receiving"`
	Adapter   string           `json:"adapter,omitempty"`
	Local     string           `json:"local"`
	Remote    string           `json:"remote"`
	Unread    int              `json:"unread"`        // bytes
	Why       string           `json:"why,omitempty"` // what keeps it on TCP
	Moves     []Move           `json:"moves,omitempty"`
	Paths     Paths            `json:"paths"`
	Counters  Counters         `json:"counters"`
}

// ownAnswer speaks for this copy of the package.
func ownAnswer(r request) Process {
	p := Process{Identity: Identity{Version: version()}, Listeners: []Listener{}, Conns: []Conn{}}
	if len(os.Args) > 0 {
		p.Command = filepath.Base(os.Args[0])
	}
	switch {
	case r.Command != "" && r.Command != p.Command:
		return p
	case r.Order != nil:
		p.Outcome = new(Obey(*r.Order))
		return p
	case !r.OnlyStats:
		for _, l := range listeners() {
			p.Listeners = append(p.Listeners, l.Describe())
		}
		walk(func(c *ConnRecord) { p.Conns = append(p.Conns, c.describe()) })
	}
	p.Orders = standingOrders()
	p.setStats(ownStats())
	return p
}

func (p *Process) setStats(s Stats) {
	p.Stats = s
	p.Bytes = PathTotals{s.Paths[config.TCP].Total(), s.Paths[config.SHM].Total(), s.Paths[config.RDMA].Total()}
}

// version returns what the program's build info says of the library. If the program
// both imports it and is built by sdpgo, there may be two.
var version = sync.OnceValue(func() string {
	var versions []string
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range append(info.Deps, &info.Main) {
			if m.Path == "github.com/sdpnet/sdpnet" {
				versions = append(versions, cmp.Or(m.Replace, m).Version)
			}
		}
	}
	return cmp.Or(strings.Join(slices.Compact(versions), " and "), "(devel)")
})

func (r *ConnRecord) describe() Conn {
	s := r.Source.Status()
	c := Conn{
		Transport: s.Chosen, Sending: s.Sending, Receiving: s.Receiving, Adapter: s.Adapter,
		Local: r.Local.String(), Remote: r.Remote.String(), Unread: r.Source.Unread(),
		Moves: s.Moves, Paths: s.Paths, Counters: s.Counters,
	}
	if s.Why != nil {
		c.Why = s.Why.Error()
	}
	return c
}
