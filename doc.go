// Package sdpnet is a drop-in replacement for TCP whose bytes go around the kernel:
// over shared memory within a host, over RDMA between hosts, and over plain TCP
// with any other peer.
//
// Change net.Listen and net.Dial to [Listen] and [Dial], and keep the rest of
// the program:
//
//	l, err := sdpnet.Listen("tcp", ":8080")
//	c, err := sdpnet.Dial("tcp", "db:8080")
//
// # Networks
//
//	tcp, tcp4, tcp6  a TCP connection, whose stream moves to shared memory or RDMA once it is in use
//	sdp              shared memory or RDMA from the first byte, or an error that says why each failed
//	shm, rdma        that one only
//	any other        package net's (see [Options.UpgradeUnix])
//
// Under "tcp" the kernel decides who is reached, and a stream outlives the failure
// of its fast path. The networks "sdp", "shm" and "rdma" are direct: they have no
// TCP connection behind them. A listener on one of those still holds its TCP port,
// and resets plain clients.
//
// Connections have TCP's addresses, errors, deadlines and half-close. One with a
// plain peer is a real *net.TCPConn (but see [Options.Rendezvous]), and the others are
// not, so assert [Conn] and [Listener] instead of *net.TCPConn and *net.TCPListener.
// Under "tcp" they all have SyscallConn and File. [TransportOf] and [InfoOf] tell which
// path a connection took, and why.
//
// # Environment
//
//	SDPNET_TRANSPORTS         a comma list of shm, rdma and tcp, which narrows the choice
//	SDPNET_PORTS              a comma list of ports and ranges, as [Options.Ports]
//	SDPNET_PEERS              a comma list of prefixes, as [Options.Peers]
//	SDPNET_RENDEZVOUS         a directory: the default for [Options.Rendezvous]
//	SDPNET_HANDSHAKE_TIMEOUT  a duration: the default for [Options.HandshakeTimeout]
//	SDPNET_ZEROCOPY           auto, read, write or off: the default for [Options.ZeroCopy]
//	SDPNET_LOSS_TIMEOUT       a duration: the default for [Options.LossTimeout]
//	SDPNET_TRAFFIC_CLASS      a number: the default for [Options.TrafficClass]
//	SDPNET_SRQ                1 turns on [Options.SharedReceiveQueue]
//	SDPNET_DEBUG              1 logs decisions to standard error
//
// docs/configuration.md has the rest.
package sdpnet
