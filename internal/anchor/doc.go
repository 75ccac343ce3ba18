// Package anchor finds out whether the other end of a TCP connection is ours, and
// if so makes a [stream.Stream] of it, with a way to get links there.
//
// Nothing here is sent on the connection, and nothing waits for the other process
// but the first question to a listener on another host. A listener announces
// itself, and a dialer that has seen that marks its socket before it connects, so
// that whichever process accepts the connection knows at once:
//
//	                the listener's sign          the dialer's mark, a hop limit
//	shared memory   an abstract socket name      markLocal
//	RDMA            its answer on the RDMA port  markRDMA
//	a directory     none                         markDirectory
//
// Anyone can put up a listener's sign, and all that it brings about is a mark. Only
// the holder of a socket can mark it. Who is at the other end of a link is proven
// later: by the kernel on one host, and otherwise by package stream.
//
// docs/protocol.md has the names and messages.
package anchor
