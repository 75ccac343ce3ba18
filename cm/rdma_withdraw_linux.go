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

	// Its sender has heard withdrawals and kept count of greetings for so long.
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
		gone, known, _ := c.request(greetNow, c.remote.Port()) // a withdrawal meets any failure again
		if gone {
			c.greeted.await(greetingWait)
		}
		if gone || !known || time.Since(c.connected)+pause > withdrawAge || c.greeted.await(pause) {
			return
		}
	}
}

// withdraw is a [greeted]'s.
func (c rdmaClaim) withdraw() (time.Duration, error) {
	if c.greeted.await(withdrawAge - time.Since(c.connected)) {
		return 0, nil
	}
	for _, port := range [...]uint16{c.remote.Port(), afterPort(c.remote.Port())} {
		switch gone, known, err := c.request(withdrawal, port); {
		case gone:
			return settleWait, nil
		case known || err != nil:
			return 0, err
		}
	}
	return greetingWait, nil // whoever could have greeted has left, perhaps just after doing so
}

// request reports whether our greeting has gone, and whether that port's holder would know of it.
func (c rdmaClaim) request(kind string, port uint16) (gone, known bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), max(c.cfg.HandshakeTimeout, greetingWait))
	defer cancel()
	to := host.IndexZone(netip.AddrPortFrom(c.remote.Addr(), port))
	reply, err := rdmacm.Ask(ctx, spareEnd(c.local.Addr(), c.remote.Addr()), to, binary.BigEndian.AppendUint16([]byte(kind), c.local.Port()))
	if err != nil && !errors.Is(err, rdmacm.ErrNotServed) && !errors.Is(err, rdmacm.ErrNotOurs) {
		return false, false, err
	}
	var r report
	_, _ = binary.Decode(reply, binary.BigEndian, &r) // a short one leaves no magic
	age := time.Since(c.began)
	return r.Magic == reportMagic && r.Greeted <= age, r.Magic == reportMagic && r.Heard > age, nil
}
