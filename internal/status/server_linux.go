package status

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
)

const (
	namePrefix = "@sdpnet-ls/"

	// patience bounds each side's wait for the other, which may be stopped.
	patience = 2 * time.Second

	maxRequest = 4 << 10
)

// startServer returns the function that stops it. There is no server if the socket
// cannot be had: connections matter more than the list of them.
func startServer() (stop func()) {
	l, err := host.Here.ListenUnix(namePrefix + rand.Text())
	if err != nil {
		return func() {}
	}
	go func() {
		for {
			c, err := l.Accept(context.Background())
			if err != nil {
				return
			}
			serve(c)
		}
	}()
	return func() { l.Close() }
}

func serve(c *host.UnixConn) {
	defer c.Close()
	cred, err := c.Peer()
	if err != nil || !host.IsOwnerOrRoot(cred.Uid) || c.SetDeadline(time.Now().Add(patience/2)) != nil {
		return
	}
	var r request
	if json.NewDecoder(io.LimitReader(c, maxRequest)).Decode(&r) != nil {
		r = request{} // the caller only wants to read
	}
	p := answer(r)
	if c.SetDeadline(time.Now().Add(patience)) == nil {
		_ = json.NewEncoder(c).Encode(p) // the caller's loss
	}
}
