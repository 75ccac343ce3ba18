package cm

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// A connection is greeted only while one process hears withdrawals for it, and has done so
// since it was made. That process listens on the listener's RDMA port, and once the listener
// has closed, on its after-port.
const (
	// A request is one of these and the dialer's TCP port. greetNow withdraws nothing.
	withdrawal, greetNow = "sdpw\x03", "sdpg\x03"

	// The kernel gives a connection's age only roughly, so one that seems up to ageSlack too
	// old is greeted. None is withdrawn until it is older than that for certain.
	ageSlack    = 40 * time.Millisecond
	withdrawAge = ageSlack + 20*time.Millisecond
)

// afterPort leaves the listener's own port to its successor.
func afterPort(port uint16) uint16 { return firstAfterPort + port%(1<<16-firstAfterPort) }

// A report is the reply to either request.
type report struct {
	Magic [4]byte

	// For so long, its sender knows of every withdrawal and greeting that concerns that dialer.
	Heard time.Duration

	// So long ago it last let a greeting go to that address and port.
	Greeted time.Duration
}

var reportMagic = [4]byte{'s', 'd', 'p', 'r'}

// rdmaClaim is a dialer's question, as far as that concerns one connection.
type rdmaClaim struct {
	anchor
	greeted *greeted

	began, connected time.Time // the dial
}

// hasten has the greeting go now, if the listener's process accepts the connection in time.
func (c rdmaClaim) hasten() {
	for pause := time.Millisecond; ; pause *= 2 {
		err := c.request(greetNow)
		if errors.Is(err, errGreetingSent) {
			c.greeted.await(greetingWait)
		}
		if err != nil || time.Since(c.connected)+pause > withdrawAge || c.greeted.await(pause) {
			return
		}
	}
}

// withdraw is a [greeted]'s.
func (c rdmaClaim) withdraw() error {
	if c.greeted.await(withdrawAge - time.Since(c.connected)) {
		return nil
	}
	return c.request(withdrawal)
}

var errNobodyKnows = errors.New("no process at the server knows whether a greeting has gone")

// request returns nil if our greeting is known not to have gone.
func (c rdmaClaim) request(kind string) error {
	ctx, cancel := context.WithTimeout(context.Background(), max(c.cfg.HandshakeTimeout, greetingWait))
	defer cancel()
	for _, port := range [...]uint16{c.remote.Port(), afterPort(c.remote.Port())} {
		to := host.IndexZone(netip.AddrPortFrom(c.remote.Addr(), port))
		reply, _ := rdmacm.Ask(ctx, spareEnd(c.local.Addr(), c.remote.Addr()), to, binary.BigEndian.AppendUint16([]byte(kind), c.local.Port()))
		var r report
		_, _ = binary.Decode(reply, binary.BigEndian, &r) // whatever fails leaves no magic
		switch age := time.Since(c.began); {
		case r.Magic != reportMagic:
		case r.Greeted <= age:
			return errGreetingSent
		case r.Heard > age:
			return nil
		}
	}
	return errNobodyKnows
}
