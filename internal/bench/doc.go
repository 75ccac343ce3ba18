// Package bench holds the workloads that sdpcat bench and the comparison
// share, and the server that answers them. It knows nothing of transports: it
// is handed listeners and dial functions.
//
// # Protocol
//
// A client opens each connection with a request of 12 bytes:
//
//	0  "SDPBEN1"  magic and version
//	7  kind       1 echo, 2 sink
//	8  size       of one message, big endian, 1 to MaxSize
//
// An echo server sends each message back. A sink reads to the end of the
// stream and answers with the number of bytes that it read (8 bytes, big
// endian). A request gets no answer of its own, so that it can share a write
// with the first message. A server closes a connection that it does not serve.
//
// The server trusts nothing that a client sends; see [Server] for its limits.
//
// # Measuring
//
// [Rate] reads no clock for each operation, since a clock read is a twentieth
// of a round trip over shared memory. [Latency] and [Paced] do. Every echo is
// compared with what was sent, and a stream's time runs until the sink has
// confirmed its last byte.
package bench
