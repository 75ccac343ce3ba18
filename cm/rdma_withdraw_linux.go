package cm

import (
	"bytes"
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

	// noneHasGone is followed by the milliseconds for which its sender has heard withdrawals.
	noneHasGone, oneHasGone = "sdp-", "sdp+"

	// The kernel gives a connection's age only roughly, so one that seems up to ageSlack too
	// old is greeted. None is withdrawn until it is older than that for certain.
	ageSlack    = 40 * time.Millisecond
	withdrawAge = ageSlack + 20*time.Millisecond
)

// afterPort leaves the listener's own port to its successor.
func afterPort(port uint16) uint16 { return firstSpare + port%(1<<16-firstSpare) }

// rdmaClaim is a dialer's question, as far as that concerns one connection.
type rdmaClaim struct {
	anchor
	greeted *greeted

	began, connected time.Time // the dial
}

// hasten has the greeting go now, if the listener's process accepts the connection in time.
func (c rdmaClaim) hasten() {
	for pause := time.Millisecond; ; pause *= 2 {
		reply, _ := c.request(greetNow, c.remote.Port()) // a withdrawal meets any failure again
		if bytes.HasPrefix(reply, []byte(oneHasGone)) {
			c.greeted.await(greetingWait)
		}
		if !bytes.HasPrefix(reply, []byte(noneHasGone)) || time.Since(c.connected)+pause > withdrawAge || c.greeted.await(pause) {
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
		reply, err := c.request(withdrawal, port)
		heard, none := bytes.CutPrefix(reply, []byte(noneHasGone))
		switch {
		case err != nil && !errors.Is(err, rdmacm.ErrNotServed) && !errors.Is(err, rdmacm.ErrNotOurs):
			return 0, err
		case bytes.HasPrefix(reply, []byte(oneHasGone)):
			return settleWait, nil
		case none && len(heard) >= 8 && int64(binary.BigEndian.Uint64(heard)) > time.Since(c.began).Milliseconds():
			return 0, nil
		}
	}
	return greetingWait, nil // whoever could have greeted has left, perhaps just after doing so
}

func (c rdmaClaim) request(kind string, port uint16) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), max(c.cfg.HandshakeTimeout, greetingWait))
	defer cancel()
	to := host.IndexZone(netip.AddrPortFrom(c.remote.Addr(), port))
	reply, err := rdmacm.Ask(ctx, spareEnd(c.local.Addr(), c.remote.Addr()), to, binary.BigEndian.AppendUint16([]byte(kind), c.local.Port()))
	if err != nil && ctx.Err() != nil {
		err = rdmacm.ErrNoAnswer
	}
	return reply, err
}
