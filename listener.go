package sdpnet

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/sdpgo/bridge"
)

// Listen announces on a local address, as net.Listen does. On "tcp" it serves
// shared memory, RDMA and plain TCP, all on the one port.
func Listen(network, address string) (net.Listener, error) {
	var lc ListenConfig
	return lc.Listen(context.Background(), network, address)
}

// Upgrade adds the fast paths to a TCP listener that the program already has.
// The result owns l, which must not be used again.
func Upgrade(l *net.TCPListener) (net.Listener, error) {
	var lc ListenConfig
	return lc.Upgrade(l)
}

// Listener is what every listener on our networks offers. *net.TCPListener
// satisfies it, and the methods mean what they do there.
type Listener interface {
	net.Listener
	SetDeadline(t time.Time) error

	// File returns a copy of the kernel's listening socket. A process that
	// inherits it can Upgrade it, and serves on the fast paths the connections that
	// it accepts. Unlike package net's, the copy stays in non-blocking mode when its
	// Fd method is called, as by os/exec.
	File() (*os.File, error)
}

var (
	_ Listener = (*net.TCPListener)(nil)
	_ Listener = (*listener)(nil)
)

// A ListenConfig holds options for listening. The zero value is ready, and the
// fields that net.ListenConfig has too mean what they do there.
type ListenConfig struct {
	// Control runs on the TCP socket before any fast path is set up. If it binds
	// the socket to a device or marks it, the listener serves only TCP.
	Control func(network, address string, c syscall.RawConn) error

	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	// Backlog is the most direct connections that may wait for Accept. Further
	// direct dialers are refused. The default is 4096. Connections that were dialed
	// on the network "tcp" wait in the kernel's queue.
	Backlog int

	Options Options
}

func (lc *ListenConfig) plain() *net.ListenConfig {
	return &net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
}

// Listen announces on a local address. The context covers only the resolution
// of the address.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	offered, plain := parseNetwork(network)
	if network == "unix" && lc.Options.UpgradeUnix {
		return lc.listenUnix(ctx, address)
	} else if offered == 0 {
		return lc.plain().Listen(ctx, network, address)
	}
	cfg, err := lc.Options.resolve(offered)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	tcp, err := lc.plain().Listen(bridge.Exempt(ctx), plain, address)
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			op.Net = network
		}
		return nil, err
	}
	l, err := lc.upgrade(tcp.(*net.TCPListener), network, cfg)
	if err != nil {
		tcp.Close()
	}
	return l, err
}

// Upgrade adds the fast paths to a TCP listener that the program already has:
// one that it inherited, or made with its own socket options. The result owns l,
// which must not be used again. On an error, l is still the caller's.
// lc.Control is not used.
func (lc *ListenConfig) Upgrade(l *net.TCPListener) (net.Listener, error) {
	cfg, err := lc.Options.resolve(config.AllTransports)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Err: err}
	}
	if err := l.SetDeadline(time.Time{}); err != nil {
		return nil, err
	}
	bridge.Release(l)
	return lc.upgrade(l, "tcp", cfg)
}

func (lc *ListenConfig) upgrade(tcp *net.TCPListener, network string, cfg *config.Config) (net.Listener, error) {
	if cfg.Fallback && cfg.Allowed&config.FastTransports == 0 {
		cfg.Log.Debug("sdpnet: listening on TCP only", "address", tcp.Addr())
		return tcp, nil
	}
	s := lc.newListenerState(cfg, network)
	socket, _ := tcp.SyscallConn() // fails only for a nil listener
	var why *config.Misses
	s.paths, why = cm.Listen(cm.ListenConfig{Settings: cfg, Socket: socket, Addr: tcp.Addr(), Queue: s.queue, NoTCP: !cfg.Fallback})
	switch {
	case why == nil:
		return s.start(tcp, tcp.Addr()), nil
	case cfg.Fallback:
		return tcp, nil
	}
	return nil, &net.OpError{Op: "listen", Net: network, Addr: tcp.Addr(), Err: listMisses(why, cfg.Offered)}
}
