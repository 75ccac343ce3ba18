package testnet

import (
	"fmt"
	"net"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// Moved reports whether bytes have gone each way on a fast path of c.
func Moved(c net.Conn) bool {
	paths := sdpnet.InfoOf(c).Paths
	return paths.SHM.Sent+paths.RDMA.Sent > 0 && paths.SHM.Received+paths.RDMA.Received > 0
}

// FastBytes returns how many bytes c has sent and received on fast paths.
func FastBytes(c net.Conn) uint64 {
	paths := sdpnet.InfoOf(c).Paths
	return paths.SHM.Sent + paths.RDMA.Sent + paths.SHM.Received + paths.RDMA.Received
}

// EchoUntilMoved makes round trips to a peer that echoes, until c has [Moved].
func EchoUntilMoved(c net.Conn) error {
	giveUp := time.Now().Add(testenv.Patience() * 3 / 4) // ahead of the watchdogs, which cannot say why
	for i := 0; !Moved(c); i++ {
		if _, plain := c.(*net.TCPConn); plain || time.Now().After(giveUp) {
			return fmt.Errorf("the stream does not move up: %v", sdpnet.InfoOf(c).PassedOver)
		}
		if err := RoundTrip(c, uint32(i), 100); err != nil {
			return err
		}
		if i > 20 { // the rest is waiting for the link
			time.Sleep(testenv.Scale(time.Millisecond, 20*time.Millisecond))
		}
	}
	return nil
}
