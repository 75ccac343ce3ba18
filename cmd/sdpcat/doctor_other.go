//go:build !linux

package main

import (
	"net"
	"net/netip"
)

func kernelsView(netip.AddrPort) (local, listens bool) { return false, false }

func containerLink(net.Conn) string { return "" }

func hostChecks() []check {
	return []check{{"build", statusFail, version() + ": shared memory and RDMA need Linux", ""}}
}
