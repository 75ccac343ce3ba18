package shm

import (
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/setup"
)

const (
	magic       = "sdpm"
	greetingLen = 40
	welcomeLen  = 8

	flagSharedPort = 1
)

// The refusals that this package gives by itself.
const (
	errClosed   = setup.RefusedClosed
	errNoMemory = setup.RefusedMemory
)

// Route is the addresses of a trunk's connections. Both are zero on a trunk
// that was reached through a Unix socket file.
type Route struct {
	Source, Destination netip.Addr
}

// appendGreeting encodes the dialer's first message.
func appendGreeting(b []byte, r Route) []byte {
	b = append(b, magic...)
	b = append(b, layoutVersion, layoutVersion, 0, 0) // the oldest and newest that we know
	src, dst := r.Source.As16(), r.Destination.As16()
	return append(append(b, src[:]...), dst[:]...)
}

func parseGreeting(b *[greetingLen]byte) (Route, setup.Refusal) {
	if string(b[:4]) != magic {
		return Route{}, setup.RefusedMalformed
	}
	if b[4] > layoutVersion || b[5] < layoutVersion {
		return Route{}, setup.RefusedVersion
	}
	return Route{
		Source:      netip.AddrFrom16([16]byte(b[8:])).Unmap(),
		Destination: netip.AddrFrom16([16]byte(b[24:])).Unmap(),
	}, 0
}

// appendWelcome encodes the listener's answer.
func appendWelcome(b []byte, refusal setup.Refusal, sharedPort bool) []byte {
	var flags byte
	if sharedPort {
		flags = flagSharedPort
	}
	return append(append(b, magic...), layoutVersion, byte(refusal), flags, 0)
}

func parseWelcome(b *[welcomeLen]byte) (sharedPort bool, err error) {
	switch {
	case string(b[:4]) != magic:
		return false, setup.RefusedMalformed
	case b[5] != 0:
		return false, setup.Refusal(b[5])
	case b[4] != layoutVersion:
		return false, setup.RefusedVersion
	}
	return b[6]&flagSharedPort != 0, nil
}
