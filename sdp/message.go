package sdp

import (
	"encoding/binary"
	"fmt"
	"syscall"
)

// headerLen is the size of the base sockets direct header (BSDH), which starts
// every message.
const headerLen = 16

// mid identifies a kind of message.
type mid uint8

const (
	midHello       mid = 0x00
	midHelloAck    mid = 0x01
	midDisConn     mid = 0x02
	midAbortConn   mid = 0x03
	midChRcvBuf    mid = 0x0B
	midChRcvBufAck mid = 0x0C
	midData        mid = 0xFF
)

// header is a decoded BSDH, less the flags, which are sent as 0 and ignored. It
// must keep to four fields: the compiler then holds it in registers, where a
// copy through the stack would wait for the message's own stores to land.
type header struct {
	mid    mid
	bufs   uint16 // receive buffers that the sender offers, counted from ack
	length uint32 // of the whole message
	serial
}

type serial struct {
	seq uint32
	ack uint32 // the last seq that the sender received
}

func (h header) put(b []byte) {
	_ = b[headerLen-1]
	binary.BigEndian.PutUint64(b, uint64(h.mid)<<56|uint64(h.bufs)<<32|uint64(h.length))
	binary.BigEndian.PutUint64(b[8:], uint64(h.seq)<<32|uint64(h.ack))
}

// parseHeader decodes the start of b, loading each byte once.
func parseHeader(b []byte) header {
	_ = b[headerLen-1]
	x, y := binary.BigEndian.Uint64(b), binary.BigEndian.Uint64(b[8:])
	return header{mid(x >> 56), uint16(x >> 32), uint32(x), serial{uint32(y >> 32), uint32(y)}}
}

// A ProtocolError reports a message that breaks the protocol. It matches
// syscall.EPROTO.
type ProtocolError struct {
	What  string // the field or rule
	Seen  uint64 // the value that the peer sent
	Limit uint64 // the value that was due, or the bound that it crossed
}

func (e *ProtocolError) Error() string {
	return fmt.Sprintf("sdp: peer broke the protocol: %s is %d, against %d", e.What, e.Seen, e.Limit)
}

// Unwrap returns syscall.EPROTO.
func (e *ProtocolError) Unwrap() error { return syscall.EPROTO }

func violation[T ~int | ~uint8 | ~uint16 | ~uint32 | ~uint64](what string, seen, limit T) error {
	return &ProtocolError{What: what, Seen: uint64(seen), Limit: uint64(limit)}
}
