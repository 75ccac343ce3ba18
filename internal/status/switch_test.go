package status

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/internal/config"
)

type fixedCounters Counters

func (c fixedCounters) Counters() Counters { return Counters(c) }
func (fixedCounters) Unread() int          { return 0 }

// switched is a stream that is always on its fast path, and only notes its orders.
type switched struct {
	Direct
	down atomic.Bool
}

func (s *switched) Traffic() Traffic  { return Traffic{Sending: s.Transport, Receiving: s.Transport} }
func (s *switched) SetDown(down bool) { s.down.Store(down) }

func addSwitched(t *testing.T, transport config.Transport, port uint16) *switched {
	s := &switched{Direct: Direct{Transport: transport, Conn: fixedCounters{}}}
	r := &ConnRecord{
		Source: s, Transport: transport,
		Local: netip.MustParseAddrPort("[::1]:180"), Remote: netip.AddrPortFrom(netip.IPv6Loopback(), port),
	}
	r.Add()
	t.Cleanup(r.Remove)
	return s
}

func TestOrdersHoldForPresentAndLaterStreams(t *testing.T) {
	for name, c := range map[string]struct {
		orders   []Order
		want     [3]bool // shm to port 80, shm to 81, rdma to 80
		standing int
	}{
		"all":             {[]Order{{Down: true}, {Down: true}}, [3]bool{true, true, true}, 1},
		"a port":          {[]Order{{Down: true, Port: 80}}, [3]bool{true, false, true}, 1},
		"a transport":     {[]Order{{Down: true, Transport: config.RDMA.String()}}, [3]bool{false, false, true}, 1},
		"all but a port":  {[]Order{{Down: true}, {Port: 80}}, [3]bool{false, true, false}, 2},
		"down and up":     {[]Order{{Down: true, Port: 80}, {Down: true, Transport: "shm"}, {}}, [3]bool{}, 0},
		"one of two ends": {[]Order{{Down: true, Port: 80}, {Down: true, Port: 81}, {Port: 80}}, [3]bool{false, true, false}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			defer Obey(Order{})
			add := func() [3]*switched {
				return [3]*switched{addSwitched(t, config.SHM, 80), addSwitched(t, config.SHM, 81), addSwitched(t, config.RDMA, 80)}
			}
			present := add()
			for _, o := range c.orders {
				Obey(o)
			}
			for _, s := range [][3]*switched{present, add()} {
				assert.Equal(t, c.want, [3]bool{s[0].down.Load(), s[1].down.Load(), s[2].down.Load()})
			}
			assert.Len(t, standingOrders(), c.standing)
		})
	}
}

func TestStreamThatOpensDuringAnOrderGetsIt(t *testing.T) {
	defer Obey(Order{})
	for i := range 200 {
		var opening sync.WaitGroup
		var s *switched
		opening.Go(func() { s = addSwitched(t, config.SHM, 80) })
		Obey(Order{Down: i%2 == 0})
		opening.Wait()
		assert.Equal(t, i%2 == 0, s.down.Load())
	}
}
