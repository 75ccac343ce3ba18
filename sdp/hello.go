package sdp

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
)

// HelloLen is the encoded size of a Hello or HelloAck.
const HelloLen = 56

const (
	sdpVersion = 0x22 // major and minor of SDP itself
	magic      = "sdpn"

	// version is the newest protocol version that we speak. Each end announces
	// its newest and the lower one is used, so any nonzero version is welcome.
	version = 3
)

// capabilities are optional features. One is used only if both ends announce it.
type capabilities uint16

const (
	capGrow   capabilities = 1 << iota // answers ChRcvBuf
	capRead                            // zero copy by RDMA read
	capWrite                           // zero copy by RDMA write
	capRevoke                          // its keys may be revoked by a send with invalidate
)

// Hello is what one end announces in the handshake: the dialer as Hello, the
// listener as HelloAck.
type Hello struct {
	Buffers  uint16   // initial credits for the peer
	RecvSize uint32   // the longest message accepted, header included
	Port     uint16   // the dialer's TCP source port
	IPv6     bool     // the dialer's address family
	Nonce    [16]byte // the dialer's challenge to the owner of the TCP port

	version uint8
	caps    capabilities
}

// NewHello describes the link l, whose receive buffers are posted.
func NewHello(l link.Link, cfg *config.Config) Hello {
	h := Hello{
		Buffers:  uint16(min(l.Posted()-spareBuffers, math.MaxUint16)),
		RecvSize: uint32(l.RecvSize()),
		version:  version,
		caps:     directCapabilities(l, cfg),
	}
	if _, ok := l.(link.Grower); ok {
		h.caps |= capGrow
	}
	return h
}

// Current reports whether the Hello's sender has this release's protocol version.
func (h Hello) Current() bool { return h.version == version }

// AppendRequest appends h as a Hello.
func (h Hello) AppendRequest(b []byte) []byte {
	m := h.encode(midHello)
	m[17] = 0x40
	if h.IPv6 {
		m[17] = 0x60
	}
	binary.BigEndian.PutUint32(m[24:], h.RecvSize)
	binary.BigEndian.PutUint16(m[28:], h.Port)
	copy(m[40:], h.Nonce[:])
	return append(b, m[:]...)
}

// AppendAck appends h as a HelloAck.
func (h Hello) AppendAck(b []byte) []byte {
	m := h.encode(midHelloAck)
	return append(b, m[:]...)
}

// encode fills the fields that Hello and HelloAck share.
func (h Hello) encode(id mid) (m [HelloLen]byte) {
	header{mid: id, bufs: h.Buffers, length: HelloLen}.put(m[:])
	m[16] = sdpVersion
	m[19] = 1 // one advertisement at a time
	binary.BigEndian.PutUint32(m[20:], h.RecvSize)
	copy(m[32:], magic)
	m[36] = h.version
	binary.BigEndian.PutUint16(m[38:], uint16(h.caps))
	return m
}

// ParseHello decodes a Hello. Padding after it is ignored.
func ParseHello(b []byte) (Hello, error) { return parseHello(b, midHello) }

// ParseHelloAck decodes a HelloAck. Padding after it is ignored.
func ParseHelloAck(b []byte) (Hello, error) { return parseHello(b, midHelloAck) }

func parseHello(b []byte, id mid) (Hello, error) {
	var m [HelloLen]byte
	if copy(m[:], b) < HelloLen {
		return refuse(config.RefusedMalformed, violation("handshake length", len(b), HelloLen))
	}
	bsdh := parseHeader(m[:])
	h := Hello{
		Buffers:  bsdh.bufs,
		RecvSize: binary.BigEndian.Uint32(m[20:]),
		version:  m[36],
		caps:     capabilities(binary.BigEndian.Uint16(m[38:])),
	}
	if id == midHello {
		h.IPv6 = m[17]>>4 == 6
		h.RecvSize = binary.BigEndian.Uint32(m[24:])
		h.Port = binary.BigEndian.Uint16(m[28:])
		h.Nonce = [16]byte(m[40:])
	}
	switch {
	case bsdh.mid != id:
		return refuse(config.RefusedMalformed, violation("handshake message ID", bsdh.mid, id))
	case m[16]>>4 != sdpVersion>>4:
		return refuse(config.RefusedVersion, violation("SDP major version", m[16]>>4, sdpVersion>>4))
	case string(m[32:36]) != magic:
		return refuse(config.RefusedVersion, violation("magic", binary.BigEndian.Uint32(m[32:]), binary.BigEndian.Uint32([]byte(magic))))
	case h.version == 0:
		return refuse(config.RefusedVersion, violation("protocol version", h.version, version))
	case bsdh.length < HelloLen:
		return refuse(config.RefusedMalformed, violation("handshake length", bsdh.length, HelloLen))
	case h.Buffers < minCredits:
		return refuse(config.RefusedMalformed, violation("initial credit", h.Buffers, minCredits))
	case h.RecvSize < link.MinRoom:
		return refuse(config.RefusedMalformed, violation("receive size", h.RecvSize, link.MinRoom))
	}
	return h, nil
}

func refuse(reason config.Refusal, cause error) (Hello, error) {
	return Hello{}, fmt.Errorf("%w: %w", reason, cause)
}
