package status

import "sync/atomic"

// Counters describe one connection, or the sum of several.
type Counters struct {
	BytesSent        uint64 `json:"bytes_sent"`
	BytesReceived    uint64 `json:"bytes_received"`
	MessagesSent     uint64 `json:"messages_sent"`
	MessagesReceived uint64 `json:"messages_received"`
	CreditStalls     uint64 `json:"credit_stalls"`
	Wakeups          uint64 `json:"wakeups"`
	BytesNotCopied   uint64 `json:"bytes_not_copied"`
	MemoryHeld       int64  `json:"memory_held"`
}

// Add adds o to c.
func (c *Counters) Add(o Counters) {
	c.BytesSent += o.BytesSent
	c.BytesReceived += o.BytesReceived
	c.MessagesSent += o.MessagesSent
	c.MessagesReceived += o.MessagesReceived
	c.CreditStalls += o.CreditStalls
	c.Wakeups += o.Wakeups
	c.BytesNotCopied += o.BytesNotCopied
	c.MemoryHeld += o.MemoryHeld
}

// Buffered is the number of unread bytes that this process has moved out of
// link buffers and onto the heap.
var Buffered atomic.Int64
