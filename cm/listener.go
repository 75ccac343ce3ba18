package cm

import (
	"net"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
)

// ListenConfig describes a listening TCP socket.
type ListenConfig struct {
	Settings *config.Config
	Socket   syscall.RawConn
	Addr     net.Addr

	// Queue gets the direct connections. If it is nil, there are none.
	Queue *Queue

	// NoTCP says that the program is given no plain connection.
	NoTCP bool
}
