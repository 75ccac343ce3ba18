package status

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/config"
)

// CauseDown is why a stream moves to TCP, or stays there, under an order.
const CauseDown = "an operator has put the stream down"

// An Order is an operator's command to put streams on TCP, or to let them leave it
// again. It holds for the streams that it selects, now and later, until another
// order selects them.
type Order struct {
	Down bool `json:"down"`

	// Port, unless it is zero, selects the streams that have it at either end.
	Port uint16 `json:"port,omitempty"`

	// Transport, unless it is empty, selects the streams that are on it or were offered it.
	Transport string `json:"transport,omitempty"`
}

// Outcome says what an order has selected.
type Outcome struct {
	Streams int `json:"streams"` // that have been told
	Direct  int `json:"direct"`  // connections that have no TCP to go to
}

func (o Order) selects(r *ConnRecord) bool {
	hasPort := func(addr fmt.Stringer) bool { return strings.HasSuffix(addr.String(), ":"+strconv.Itoa(int(o.Port))) }
	if o.Port != 0 && !hasPort(r.Local) && !hasPort(r.Remote) {
		return false
	}
	if o.Transport == config.TCP.String() {
		return r.Source.Traffic().on(config.TCP)
	}
	return o.Transport == "" || o.Transport == r.Transport.String()
}

// covers reports whether o selects every stream that the other order does.
func (o Order) covers(other Order) bool {
	return (o.Port == 0 || o.Port == other.Port) &&
		(o.Transport == "" || o.Transport == other.Transport || o.Transport == config.TCP.String())
}

var orders struct {
	given atomic.Bool // ever; until then a new stream does not take mu

	// mu is held across calls of SetDown, so that the last order is the last call.
	mu       sync.Mutex
	standing []Order // oldest first; empty unless one of them is down
}

// Obey carries out an order.
func Obey(o Order) (done Outcome) {
	orders.mu.Lock()
	defer orders.mu.Unlock()
	orders.given.Store(true)
	before := len(orders.standing)
	standing := append(slices.DeleteFunc(orders.standing, o.covers), o)
	standing = withoutIdle(standing)
	orders.standing = standing

	// A process that is down can be told to come up, even with nothing else to list.
	registry.listed.Add(int64(len(standing) - before))
	settleSoon()

	walk(func(r *ConnRecord) {
		switch {
		case !o.selects(r):
		case r.anchored == nil:
			done.Direct++
		default:
			r.anchored.SetDown(o.Down)
			done.Streams++
		}
	})
	return done
}

// withoutIdle drops each order to come up that has nothing before it to undo.
func withoutIdle(all []Order) (kept []Order) {
	for _, o := range all {
		undoes := func(earlier Order) bool {
			return earlier.Down && (o.Port == 0 || earlier.Port == 0 || o.Port == earlier.Port)
		}
		if o.Down || slices.ContainsFunc(kept, undoes) {
			kept = append(kept, o)
		}
	}
	return kept
}

// applyOrders is for a stream that has just been listed. An order that it does not
// see here will find it in the list.
func (r *ConnRecord) applyOrders() {
	if !orders.given.Load() {
		return
	}
	orders.mu.Lock()
	defer orders.mu.Unlock()
	down := false
	for _, o := range orders.standing {
		if o.selects(r) {
			down = o.Down
		}
	}
	r.anchored.SetDown(down)
}

func standingOrders() []Order {
	orders.mu.Lock()
	defer orders.mu.Unlock()
	return slices.Clone(orders.standing)
}
