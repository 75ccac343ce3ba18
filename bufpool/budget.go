package bufpool

import "github.com/sdpnet/sdpnet/internal/config"

// Purpose says which budget a buffer counts against.
type Purpose uint8

const (
	// Essential is for what a connection cannot work without.
	Essential Purpose = iota
	// Receive is for receive buffers that have grown.
	Receive
	// Send is for messages on their way out.
	Send
)

const (
	poolLimit         = 1 << 30
	defaultElasticMiB = 34
)

// budget counts the bytes handed out for each purpose.
type budget struct {
	used, limit [Send + 1]int64
}

func newBudget(memlock int64) budget {
	elastic, set := config.RDMABudget()
	if !set {
		elastic = defaultElasticMiB << 20
	}
	send := elastic * 8 / defaultElasticMiB
	return budget{limit: [...]int64{
		Essential: poolLimit,
		Receive:   min(elastic-send, memlock/4),
		Send:      min(send, memlock/8),
	}}
}

// take counts n buffers of class c, if they fit.
func (b *budget) take(p Purpose, c class, n int) bool {
	limit := b.limit[p]
	if p != Essential {
		limit = limit / 8 * [classes]int64{8, 8, 7, 5}[c]
	}
	bytes := int64(n) * int64(c.size())
	if b.used[p]+bytes > limit {
		return false
	}
	b.used[p] += bytes
	return true
}

func (b *budget) give(p Purpose, c class, n int) { b.used[p] -= int64(n) * int64(c.size()) }
