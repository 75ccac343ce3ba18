//go:build linux

package rxe

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// carried is how a capture's payload bytes travelled.
type carried struct {
	sent, read, written int
	revocations         int // sends with invalidate
}

func (c capture) carried() (sum carried) {
	const (
		sendFirst, sendOnly                       = 0, 4
		writeFirst, writeMiddle, writeLast        = 6, 7, 8
		writeOnly                                 = 10
		readFirst, readMiddle, readLast, readOnly = 13, 14, 15, 16 // the responses
		sendInvalidate                            = 23

		overhead, reth, aeth = 8 + 12 + 4, 16, 4
		srcAvail, data       = 0xfe, 0xff
		bth, bsdh            = "infiniband.bth.", "infiniband_sdp.bsdh."
	)
	type identity struct {
		source, psn string
		response    bool // these take the numbers of the other end's requests
	}
	seen := map[identity]bool{}
	for _, p := range c.packets("ip && infiniband.bth.opcode <= 23 && infiniband.bth.opcode != 17",
		"ip.src", "udp.length", bth+"opcode", bth+"psn", bth+"padcnt", bsdh+"mid", bsdh+"len") {
		opcode := p.number(c.t, bth+"opcode")
		id := identity{p["ip.src"], p[bth+"psn"], opcode >= readFirst && opcode <= readOnly}
		if seen[id] {
			continue // sent again
		}
		seen[id] = true
		switch n := p.number(c.t, "udp.length") - overhead - p.number(c.t, bth+"padcnt"); opcode {
		case sendFirst, sendOnly:
			if headers, ok := map[int]int{data: 16, srcAvail: 32}[p.number(c.t, bsdh+"mid")]; ok {
				sum.sent += p.number(c.t, bsdh+"len") - headers
			}
		case writeFirst, writeOnly:
			sum.written += n - reth
		case writeMiddle, writeLast:
			sum.written += n
		case readFirst, readLast, readOnly:
			sum.read += n - aeth
		case readMiddle:
			sum.read += n
		case sendInvalidate:
			sum.revocations++
		}
	}
	return sum
}

// The zero-length writes that ask for a completion carry nothing, and so do not count.
func TestZeroCopyModesOnTheWire(t *testing.T) {
	guests(t)
	const size = 2<<20 + 17
	for _, mode := range []string{"read", "write", "off"} {
		t.Run(mode, func(t *testing.T) {
			var got carried
			// On a busy machine the reader may be late for every offer, which is no fault.
			for range 20 {
				c := startCapture(t)
				transfer{network: "rdma", env: "SDPNET_ZEROCOPY=" + mode, up: size}.run(t)
				got = c.carried()
				t.Logf("%+v", got)
				assert.Equal(t, size, got.sent+got.read+got.written, "each byte travels once")
				if mode == "off" || got.sent < size {
					break
				}
			}
			assert.Equal(t, mode == "read", got.read > 0, "RDMA reads")
			assert.Equal(t, mode == "write", got.written > 0, "RDMA writes")
			assert.Equal(t, mode != "off", got.revocations > 0, "sends with invalidate")
		})
	}
}
