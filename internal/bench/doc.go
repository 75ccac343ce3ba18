// Package bench holds what sdpcat bench and the harness in bench/ share: the
// workloads, the server that answers them, and the way to start a second process.
// It knows nothing of transports: it is handed listeners and dial functions.
//
// # Protocol
//
// A client opens each connection with a request of 12 bytes:
//
//	0  "SDPBEN1"  magic and version
//	7  kind       1 echo, 2 sink, 3 source
//	8  size       of one message, big endian, 1 to MaxSize
//
// An echo server sends each message back. A source writes messages until the
// client closes. A sink reads, and reports how many bytes it has read (8 bytes,
// big endian) at the end of the stream, and after a message whose last byte is
// inverted; the client writes nothing more until it has that report. A request
// gets no answer of its own, so that it can share a write with the first
// message. A server closes a connection that it does not serve.
//
// The server trusts nothing that a client sends; see [Server] for its limits.
//
// # Measuring
//
// [Window.Rate] reads no clock for each operation, since a clock read is a
// twentieth of a round trip over shared memory. [Window.Latency] does. Every
// echo is compared with what was sent, and an upload's time runs until the sink
// has confirmed its last byte.
//
// # Peers
//
// A benchmark calls [RunIfPeer] as it starts, and [StartJob] to run a copy of
// itself. The two exchange JSON values over the copy's standard input and output.
package bench
