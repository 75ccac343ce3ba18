package sdp

import "github.com/sdpnet/sdpnet/internal/meter"

func init() { meter.Unread = func(c any) int { return c.(*Conn).countUnread() } }

// countUnread takes in what has arrived, and counts the bytes that wait for Read.
func (c *Conn) countUnread() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	c.armAndSend()
	n := c.in.spill.size
	for _, m := range c.in.held.items[c.in.held.head:] {
		n += len(m.data)
	}
	return n
}
