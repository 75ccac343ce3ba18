package sdpnet

import (
	"net"
	"runtime"
	"sync"
	"time"
	"weak"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/sdpgo/bridge"
	"github.com/sdpnet/sdpnet/internal/status"
)

// Info says which path a connection took, why, and what it has carried.
type Info struct {
	// Transport is what [TransportOf] returns.
	Transport Transport `json:"transport"`

	// Sending and Receiving are where the two directions are now. Each moves to
	// Transport with its first Write after the connection has shown that it is in use.
	Sending   Transport `json:"sending"`
	Receiving Transport `json:"receiving"`

	// Adapter names the RDMA adapter that the stream last moved to.
	Adapter string `json:"adapter,omitempty"`

	// Moves are the stream's latest changes of path, oldest first.
	Moves []Move `json:"moves,omitempty"`

	// Paths counts the bytes on each path. It is zero for a connection with a plain peer.
	Paths Paths `json:"paths"`

	// PassedOver says why each faster transport was not used. It is empty for a
	// connection that this package did not make.
	PassedOver []*PathError `json:"passed_over,omitempty"`

	// Counters count bytes on every path. They are zero for a connection with a plain peer.
	Counters Counters `json:"counters"`
}

// A Move is a stream's change of path.
type Move struct {
	Time  time.Time `json:"time"`
	To    Transport `json:"to"`
	Cause string    `json:"cause"`
}

// Paths counts the bytes that a program has written and read on each path. Those
// that were sent again after a link failed count once, for that link.
type Paths struct {
	TCP  PathBytes `json:"tcp"`
	SHM  PathBytes `json:"shm"`
	RDMA PathBytes `json:"rdma"`
}

// PathBytes counts the bytes on one path.
type PathBytes struct {
	Sent     uint64 `json:"sent"`
	Received uint64 `json:"received"`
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
	t := TransportOf(c)
	var m config.Misses
	switch c := unwrap(c).(type) {
	case *anchoredConn:
		return infoFrom(c.stream.Status(), c.shmMiss)
	case *conn:
		return infoFrom(c.record.Source.Status(), c.shmMiss)
	case *net.TCPConn:
		known := bridge.ConnOf(c)
		if known == nil {
			m = recall(c)
			break
		}
		var st status.Stream
		if st, m = bridge.ReadReport(known.Report()); known.HasStream() {
			return infoFrom(st, m[SHM])
		}
	case *net.UnixConn:
		m = recall(c)
	}
	return Info{Transport: t, Sending: t, Receiving: t, PassedOver: listMisses(&m, config.FastTransports)}
}

func infoFrom(st status.Stream, shmMiss error) Info {
	m := config.Misses{SHM: shmMiss}
	m[st.Offered] = st.Why
	info := Info{
		Transport: Transport(st.Chosen), Sending: Transport(st.Sending), Receiving: Transport(st.Receiving),
		Adapter:    st.Adapter,
		Paths:      pathsFrom(st.Paths),
		PassedOver: listMisses(&m, config.FastTransports),
		Counters:   Counters(st.Counters),
	}
	for _, move := range st.Moves {
		info.Moves = append(info.Moves, Move{move.Time, Transport(move.To), move.Cause})
	}
	return info
}

func pathsFrom(p status.Paths) Paths {
	return Paths{PathBytes(p[TCP]), PathBytes(p[SHM]), PathBytes(p[RDMA])}
}

// reasons maps a weak pointer to a kernel connection to its *config.Misses. A fallback
// is package net's own type, so it has nowhere to keep them.
var reasons sync.Map

func remember(c net.Conn, m *config.Misses) {
	switch c := c.(type) {
	case *net.TCPConn:
		status.NotePlain(m.Causes())
		rememberFor(c, m)
	case *net.UnixConn:
		rememberFor(c, m)
	}
}

func rememberFor[T any](c *T, m *config.Misses) {
	key := weak.Make(c)
	reasons.Store(key, m)
	runtime.AddCleanup(c, func(key weak.Pointer[T]) { reasons.Delete(key) }, key)
}

func recall[T any](c *T) config.Misses {
	if m, ok := reasons.Load(weak.Make(c)); ok {
		return *m.(*config.Misses)
	}
	return config.Misses{}
}
