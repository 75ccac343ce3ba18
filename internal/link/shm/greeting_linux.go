package shm

import (
	"fmt"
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
	lanes [2]int // by side; at least 1
}

func agree(dialerLanes, listenerLanes uint8) terms {
	return terms{[2]int{max(int(dialerLanes), 1), max(int(listenerLanes), 1)}}
}

// appendGreeting encodes the dialer's first message, with a range of one layout.
func appendGreeting(b []byte, r Route, lanes uint8) []byte {
	b = append(b, magic...)
	b = append(b, layout, layout, lanes, 0)
	src, dst := r.Source.As16(), r.Destination.As16()
	return append(append(b, src[:]...), dst[:]...)
}

// parseGreeting picks the terms for a listener that wants that many lanes.
func parseGreeting(b *[greetingLen]byte, lanes uint8) (Route, terms, config.Refusal) {
	if string(b[:4]) != magic {
		return Route{}, terms{}, config.RefusedMalformed
	}
	if layout < b[4] || layout > b[5] {
		return Route{}, terms{}, config.RefusedVersion
	}
	return Route{
		Source:      netip.AddrFrom16([16]byte(b[8:])).Unmap(),
		Destination: netip.AddrFrom16([16]byte(b[24:])).Unmap(),
	}, agree(b[6], lanes), 0
}

// appendWelcome encodes the listener's consent.
func appendWelcome(b []byte, agreed terms, sharedPort bool) []byte {
	var flags byte
	if sharedPort {
		flags = flagSharedPort
	}
	return append(append(b, magic...), layout, 0, flags, byte(agreed.lanes[listener]))
}

// appendRefusal encodes the listener's other answer.
func appendRefusal(b []byte, why config.Refusal) []byte {
	return append(append(b, magic...), layout, byte(why), 0, 0)
}

// parseWelcome decodes the answer to a greeting that asked for that many lanes.
func parseWelcome(b *[welcomeLen]byte, lanes uint8) (agreed terms, sharedPort bool, err error) {
	switch {
	case string(b[:4]) != magic:
		return terms{}, false, config.RefusedMalformed
	case b[5] == byte(config.RefusedVersion), b[5] == 0 && b[4] != layout:
		return terms{}, false, fmt.Errorf("%w: it takes shared-memory layouts from %d, but not this end's %d",
			config.RefusedVersion, b[4], layout)
	case b[5] != 0:
		return terms{}, false, config.Refusal(b[5])
	}
	return agree(lanes, b[7]), b[6]&flagSharedPort != 0, nil
}
