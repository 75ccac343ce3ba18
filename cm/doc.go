// Package cm is the connection manager of sdpnet: it goes from an address or a TCP
// connection to a link whose other end is proven. Programs use it through package sdpnet;
// none of its names is of use to them. docs/protocol.md has the names and messages.
//
// # Anchored connections
//
// Package net dials and accepts, and neither waits for the other process. A dialer that
// has reason to think the listener ours marks its handshake by its hop limit, so that
// whichever process accepts knows at once. Later, if the connection is busy enough, its
// ends pair: the dialer waits, the acceptor knocks, they make a link, and each checks
// that the other holds this very connection.
//
//	               the listener's sign    the dialer's claim    where it waits      the proof
//	one namespace  an abstract name       none is needed        an abstract name    the kernel's word
//	a directory    none                   a symbolic link       a socket file       the greeting
//	RDMA           its answer             its question          an RDMA port        the greeting
//
// On shared memory the meeting leaves a trunk between the two processes. Later connections
// skip the meeting, and ask for their link on that trunk.
//
// To follow a Dial, read dial_linux.go, pairing_linux.go, shm_meet_linux.go and, for a
// greeting, greeted_linux.go and proof_linux.go. To follow an Accept, read listener_linux.go,
// pairing_linux.go, shm_meet_linux.go, greeter_linux.go and proof_linux.go.
//
// # Direct connections
//
// A fast path is used only toward the owner of the TCP port. Over shared memory the kernel
// names the listening socket and its user, and the process behind the rendezvous socket
// must be that user. Over RDMA the listener answers a challenge on the TCP port itself.
// These connections reach Accept through a [Queue].
//
// # Strangers
//
// Any local user can take or call our names. Every Unix socket here is a host.UnixConn, and
// the descriptors and tables that others can make us hold are bounded.
package cm
