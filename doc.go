// Package sdpnet is a drop-in replacement for TCP that goes around the kernel:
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
//	tcp, tcp4, tcp6  shared memory, RDMA and TCP on one port; Dial takes the first that works
//	sdp              shared memory or RDMA, or an error that says why each failed
//	shm, rdma        that one only
//	any other        package net's (see [Options.UpgradeUnix])
//
// A listener always holds its TCP port. On the last three networks it resets
// plain clients.
//
// Connections have TCP's addresses, errors, deadlines and half-close. One that
// falls back is a real *net.TCPConn, and one on a fast path is not, so assert
// [Conn] and [Listener] instead of *net.TCPConn and *net.TCPListener.
// [TransportOf] and [InfoOf] tell which path a connection took, and why.
//
// # Environment
//
//	SDPNET_TRANSPORTS         a comma list of shm, rdma and tcp, which narrows the choice
//	SDPNET_HANDSHAKE_TIMEOUT  a duration: the default for [Options.HandshakeTimeout]
//	SDPNET_ZEROCOPY           auto, read, write or off: the default for [Options.ZeroCopy]
//	SDPNET_LOSS_TIMEOUT       a duration: the default for [Options.LossTimeout]
//	SDPNET_TRAFFIC_CLASS      a number: the default for [Options.TrafficClass]
//	SDPNET_SRQ                1 turns on [Options.SharedReceiveQueue]
//	SDPNET_DEBUG              1 logs decisions to standard error
package sdpnet
