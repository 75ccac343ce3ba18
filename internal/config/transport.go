package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Transport is what carries a stream's bytes. Its values are those of
// sdpnet.Transport.
type Transport uint8

// The transports.
const (
	TCP Transport = iota
	SHM
	RDMA

	// Transports is how many there are.
	Transports
)

var transportNames = [Transports]string{"tcp", "shm", "rdma"}

// String returns "tcp", "shm" or "rdma".
func (t Transport) String() string { return transportNames[t] }

// MarshalText returns the same as String.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads what String returns.
func (t *Transport) UnmarshalText(text []byte) error {
	i := slices.Index(transportNames[:], string(text))
	if i < 0 {
		return fmt.Errorf("unknown transport %q", text)
	}
	*t = Transport(i)
	return nil
}

// Remote reports whether t may lead to another host by a link.
func (t Transport) Remote() bool { return t == RDMA }

// FastOrder is the order in which the fast paths are tried.
var FastOrder = [...]Transport{SHM, RDMA}

// TransportSet has a bit for each Transport.
type TransportSet uint8

// The sets that the networks "sdp" and "tcp" offer.
const (
	FastTransports TransportSet = 1<<SHM | 1<<RDMA
	AllTransports               = FastTransports | 1<<TCP
)

// Has reports whether t is in s.
func (s TransportSet) Has(t Transport) bool { return s&(1<<t) != 0 }

// String returns a comma list.
func (s TransportSet) String() string {
	var names []string
	for _, t := range [...]Transport{SHM, RDMA, TCP} {
		if s.Has(t) {
			names = append(names, t.String())
		}
	}
	return strings.Join(names, ",")
}

// Misses is why each fast transport was not used, or nil if it was or came later.
type Misses [Transports]error

// Missed returns the misses of a connection that can use no fast transport.
func Missed(why error) Misses { return Misses{SHM: why, RDMA: why} }

// Causes returns why not shared memory and why not RDMA, without the details.
func (m *Misses) Causes() [2]string {
	cause := func(err error) string {
		if u, ok := errors.AsType[*Unavailable](err); ok {
			return u.Cause
		} else if err != nil {
			return err.Error()
		}
		return ""
	}
	return [2]string{cmp.Or(cause(m[SHM]), "it was not tried"), cause(m[RDMA])}
}
