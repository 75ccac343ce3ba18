package status

import (
	"context"
	"strconv"
)

// A Query says which processes [Ask] is to ask, and what. Root is answered by all of
// them, and any other user by their own.
type Query struct {
	// Everywhere adds, for root, the other network namespaces that a visible process is
	// in, as far as it may enter them.
	Everywhere bool

	// Process, unless it is empty, is the PID or the command name of those to ask.
	Process string

	// Order, unless it is nil, is to be obeyed. The answers then list nothing.
	Order *Order

	// OnlyStats leaves the listeners and the connections out.
	OnlyStats bool
}

// List asks each process in this network namespace for all that it has.
func List(ctx context.Context) ([]Process, error) { return Ask(ctx, Query{}) }

// A request is what one process is sent.
type request struct {
	// Command, unless it is empty, is the name of the only program that is to heed the rest.
	Command   string `json:"command,omitempty"`
	Order     *Order `json:"order,omitempty"`
	OnlyStats bool   `json:"only_stats,omitempty"`
}

// requestFor returns false if q is not for that process. Only the process knows its
// whole name.
func (q Query) requestFor(pid int) (request, bool) {
	r := request{Order: q.Order, OnlyStats: q.OnlyStats}
	if wanted, err := strconv.Atoi(q.Process); err == nil {
		return r, wanted == pid
	}
	r.Command = q.Process
	return r, true
}
