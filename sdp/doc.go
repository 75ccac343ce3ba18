// Package sdp is the protocol engine of sdpnet: it turns a link that carries
// messages into a byte stream that behaves as TCP does. Programs use it through
// package sdpnet. The message formats are in docs/protocol.md.
//
// # Credits
//
// Every message takes one of the peer's receive buffers, and says how many of
// ours are free. Payload needs 4 credits and other control messages 2. The last
// credit goes only to an update that raises the peer's credit by 2 or more, so
// the two ends can never both be left with none. As each update grants at least
// twice what it costs, updates die out instead of answering each other for ever.
// A grant of 3 is the closed window: control flows, and data does not.
//
// DisConn and AbortConn are each sent at most once, into two buffers that are
// never advertised, so that Close does not wait for the peer.
//
// # Slack
//
// Link buffers are few and are released in order. When the peer is stuck and
// the application has not read for a millisecond, unread bytes move to the heap,
// which is called spilling, and their credit returns. A link that holds far less than
// a Read takes is spilled at once. The advertised window shrinks as that store nears
// its limit.
//
// # Legs
//
// A [Leg] is the same engine under an anchored stream. It spills nothing, and sends
// payload only between the notes Up and Down. It keeps a credit back for each note
// that ends something. On RDMA its Write returns once the peer's adapter has the bytes.
//
// # Locking
//
// The calling goroutine does the work. Conn.mu guards all state and every call
// to the link; it is dropped to wait and to copy large messages, and Conn.lent
// then keeps the link from being freed. Conn.rmu and Conn.wmu order whole Reads
// and Writes, and are taken before mu. An event on the link is handed to a blocked
// call if there is one, so that whoever reports it need not take mu.
//
// # Trust
//
// Nothing that the peer sends is believed. Each header field is loaded once and
// checked, and a bad one fails that connection with a [ProtocolError].
package sdp
