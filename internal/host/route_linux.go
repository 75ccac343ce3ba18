package host

import (
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

// Route is the kernel's way to an address.
type Route struct {
	Local  bool       // the address is this network namespace's own
	OnLink bool       // there is no gateway on the way
	Source netip.Addr // the address that a connection would come from, if known
}

// RouteTo looks up the route to dst.
func (ns Namespace) RouteTo(dst netip.Addr) (Route, error) {
	dst = dst.Unmap()
	req := make([]byte, unix.SizeofRtMsg, 64)
	req[0], req[1] = family(dst), byte(dst.BitLen())
	req = appendAttr(req, unix.RTA_DST, dst.AsSlice())
	if index := zoneIndex(dst.Zone()); index != 0 {
		req = appendAttr(req, unix.RTA_OIF, native.AppendUint32(nil, uint32(index)))
	}
	var buf replyBuffer
	reply, err := ns.ask(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, req, &buf)
	if err != nil {
		return Route{}, err
	}
	if len(reply) < unix.SizeofRtMsg {
		return Route{}, errMalformed
	}
	kind := reply[7]
	r := Route{Local: kind == unix.RTN_LOCAL, OnLink: kind == unix.RTN_LOCAL || kind == unix.RTN_UNICAST}
	for kind, value := range attrs(reply[unix.SizeofRtMsg:]) {
		switch kind {
		case unix.RTA_GATEWAY, unix.RTA_VIA:
			r.OnLink = false
		case unix.RTA_PREFSRC:
			r.Source, _ = netip.AddrFromSlice(value)
		}
	}
	return r, nil
}

func family(a netip.Addr) byte {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func zoneIndex(zone string) int {
	if zone == "" {
		return 0
	}
	if ifi, err := net.InterfaceByName(zone); err == nil {
		return ifi.Index
	}
	index, _ := strconv.Atoi(zone)
	return index
}
