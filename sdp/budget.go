package sdp

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/status"
)

// Tests replace these.
var (
	// spillBudget limits the spilled bytes of the whole process.
	spillBudget = config.Budget

	// spillCeiling limits them whatever the need, unless the budget is higher.
	spillCeiling = func() int64 { return host.MemoryLimits().Bytes / 8 }

	// assuredSlack is what each connection may spill when the budget is used up, so
	// that stalled connections cannot make a healthy one block.
	assuredSlack = 64 << 10
)

func budgetRoom() int64 { return spillBudget() - status.Buffered.Load() }

// ceilingRoom is what is left for the spills that the budget does not stop: the assured
// slack, and those that our own Write needs.
func ceilingRoom() int64 { return spillCeiling() - status.Buffered.Load() }

// assuredRoom is what is left of the assured slack.
func (c *Conn) assuredRoom() int64 {
	room := assuredSlack - c.in.spill.size
	if room <= 0 || ceilingRoom() <= 0 {
		return 0
	}
	return int64(room)
}

// budgetWaiters are the connections whose peers may be stuck only because other
// connections have used up the budget. Nothing on their own links would ever
// tell them that it is back, so one timer looks while there are any.
var budgetWaiters struct {
	sync.Mutex                // taken after Conn.mu
	conns      map[*Conn]bool // true if its own Write is stuck too
	timer      *time.Timer
}

const budgetPoll = 250 * time.Millisecond

// awaitBudget arranges a later look if the budget is all that closes the window.
func (c *Conn) awaitBudget() {
	if c.in.overBudget || c.anchored != nil || c.ending.gone || c.ending.eof {
		return
	}
	room := budgetRoom()
	if room >= int64(c.in.limit-c.in.spill.size) || room >= int64(controlCredits*c.link.RecvSize()) {
		return
	}
	c.joinBudgetWaiters(false)
}

func (c *Conn) joinBudgetWaiters(starved bool) {
	c.in.overBudget = true
	b := &budgetWaiters
	b.Lock()
	defer b.Unlock()
	if len(b.conns) == 0 {
		b.conns = map[*Conn]bool{}
		b.timer = time.AfterFunc(budgetPoll, pollBudget)
	}
	b.conns[c] = starved
}

func (c *Conn) leaveBudget() {
	if !c.in.overBudget {
		return
	}
	b := &budgetWaiters
	b.Lock()
	defer b.Unlock()
	if delete(b.conns, c); len(b.conns) == 0 {
		b.timer.Stop()
	}
}

func pollBudget() {
	b := &budgetWaiters
	b.Lock()
	conns := b.conns
	canFeed := ceilingRoom() > 0 && slices.Contains(slices.Collect(maps.Values(conns)), true)
	if len(conns) > 0 && budgetRoom() <= spillBudget()/64 && !canFeed {
		b.timer.Reset(budgetPoll)
		b.Unlock()
		return
	}
	b.conns = nil
	b.Unlock()
	for c := range conns {
		c.mu.Lock()
		c.in.overBudget = false
		c.armAndSend()
		c.mu.Unlock()
	}
}
