// Package cm is the connection manager of sdpnet: it goes from an address to a
// direct connection, over shared memory or RDMA. Programs use it through package
// sdpnet; none of its names is of use to them.
//
// A fast path is used only toward the owner of the TCP port. Over shared memory
// the kernel names the listening socket and its user, and the process behind the
// rendezvous socket must be that user. Over RDMA the listener answers a
// challenge on the TCP port itself. A plain peer is sent nothing.
//
// Package internal/anchor does the same for a TCP connection that exists already.
package cm
