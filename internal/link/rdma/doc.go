// Package rdma is the link over a reliable connected queue pair. One message is
// one Send.
//
// # Objects
//
// A [Link] is made of an endpoint of package rdmacm, and a queue pair. Links on one
// device share a workspace: a protection domain, a buffer pool, completion
// queues and perhaps a shared receive queue. The workspace goes soon after its
// last link.
//
// # Sending
//
// Every request on a send queue has a sequence number. Requests complete in
// order, so only one in signalEvery asks for a completion, which vouches for all
// before it. When one is needed and no message is there to carry it (an idle
// link holds buffers, Close waits, a keepalive is due), a zero-length RDMA write
// does. It needs neither a receive buffer nor a key at the peer.
//
// Released receive buffers are posted together with the next send, in the same
// cgo call. The peer cannot learn of them any earlier.
//
// # Receiving
//
// Whoever polls a completion queue (a spinning Read or Write, the shared poller,
// or the goroutine on its channel) hands each completion to its link through
// atomic cursors, and calls Notify only after it has dropped the queue's lock.
//
// # Ending
//
// Every failure takes one path: the queue pair is moved to the error state, the
// completion queue is drained, and only then does Next report the error. So a
// message that the peer saw acknowledged is never lost to a disconnect. A
// disconnect looks the same whether the peer closed or died, so Next never
// returns io.EOF: the engine's DisConn tells the two apart.
//
// # Locks
//
// In order: Link.life, the engine's lock, Link.mu, and then any one of
// completionQueue.mu (which may take sharedQueue.mu), openWorkspaces and the pool's.
//
// # Trust
//
// A peer has no key to any buffer here, only to the bytes of a zero-copy transfer
// while that lasts. It chooses the length and the number of its messages, and too
// much of either ends its own link only.
package rdma
