package shm

import (
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/config"
)

const (
	magic       = "sdpm"
	greetingLen = 40
	welcomeLen  = 8

	flagSharedPort = 1
)

// The refusals that this package gives by itself.
const (
	errClosed   = config.RefusedClosed
	errNoMemory = config.RefusedMemory
)

// Route is the addresses of a trunk's connections. Both are zero on a trunk
// that was reached through a Unix socket file.
type Route struct {
	Source, Destination netip.Addr
}

// terms is what the two ends agree on in the handshake.
type terms struct {
	layout uint8
	lanes  [2]int // by side; at least 1
}

func agree(layout, dialerLanes, listenerLanes uint8) terms {
	if layout == 1 {
		return terms{layout, [2]int{1, 1}}
	}
	return terms{layout, [2]int{max(int(dialerLanes), 1), max(int(listenerLanes), 1)}}
}

// appendGreeting encodes the dialer's first message.
func appendGreeting(b []byte, r Route, lanes uint8) []byte {
	b = append(b, magic...)
	b = append(b, oldestLayout, newestLayout, lanes, 0)
	src, dst := r.Source.As16(), r.Destination.As16()
	return append(append(b, src[:]...), dst[:]...)
}

// parseGreeting picks the terms for a listener that wants that many lanes.
func parseGreeting(b *[greetingLen]byte, lanes uint8) (Route, terms, config.Refusal) {
	if string(b[:4]) != magic {
		return Route{}, terms{}, config.RefusedMalformed
	}
	layout := min(b[5], newestLayout)
	if layout < max(b[4], oldestLayout) {
		return Route{}, terms{}, config.RefusedVersion
	}
	return Route{
		Source:      netip.AddrFrom16([16]byte(b[8:])).Unmap(),
		Destination: netip.AddrFrom16([16]byte(b[24:])).Unmap(),
	}, agree(layout, b[6], lanes), 0
}

// appendWelcome encodes the listener's consent.
func appendWelcome(b []byte, agreed terms, sharedPort bool) []byte {
	var flags, lanes byte
	if sharedPort {
		flags = flagSharedPort
	}
	if agreed.layout > 1 {
		lanes = byte(agreed.lanes[listener])
	}
	return append(append(b, magic...), agreed.layout, 0, flags, lanes)
}

// appendRefusal encodes the listener's other answer.
func appendRefusal(b []byte, why config.Refusal) []byte {
	return append(append(b, magic...), oldestLayout, byte(why), 0, 0)
}

// parseWelcome decodes the answer to a greeting that asked for that many lanes.
func parseWelcome(b *[welcomeLen]byte, lanes uint8) (agreed terms, sharedPort bool, err error) {
	switch {
	case string(b[:4]) != magic:
		return terms{}, false, config.RefusedMalformed
	case b[5] != 0:
		return terms{}, false, config.Refusal(b[5])
	case b[4] < oldestLayout || b[4] > newestLayout:
		return terms{}, false, config.RefusedVersion
	}
	return agree(b[4], lanes, b[7]), b[6]&flagSharedPort != 0, nil
}
