// Package accept is a listener's queue: the kernel's, merged with that of the
// direct connections, which the kernel knows nothing of.
//
// Accept takes a connection from the kernel itself, as package net does, so a
// process that does not call it gets none. A direct connection that arrives calls
// that off by the socket's deadline. Only while a direct handshake needs the socket
// does a goroutine of ours accept, and what else it finds then waits in the queue.
package accept
