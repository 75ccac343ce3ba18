package sdpnet

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// Adapter describes an RDMA device.
type Adapter struct {
	Name     string `json:"name"` // such as mlx5_0 or rxe0
	GUID     string `json:"guid"`
	Firmware string `json:"firmware"`

	// Addrs are the addresses of all its ports: those to listen on or dial from.
	Addrs []netip.Addr  `json:"addrs"`
	Ports []AdapterPort `json:"ports"`

	Limits AdapterLimits `json:"limits"`

	SharedReceiveQueue bool `json:"shared_receive_queue"` // see [Options.SharedReceiveQueue]
	MemoryWindows      bool `json:"memory_windows"`       // type 2, which zero copy prefers
}

// AdapterPort is one port of an [Adapter].
type AdapterPort struct {
	Number     int          `json:"number"` // from 1
	Fabric     string       `json:"fabric"` // "infiniband", "roce" or "iwarp"
	State      string       `json:"state"`  // "active" if it carries traffic; else "down", "init" and so on
	MTU        int          `json:"mtu"`
	MaxMessage int64        `json:"max_message"` // bytes in one transfer
	Interfaces []string     `json:"interfaces"`
	Addrs      []netip.Addr `json:"addrs"`
}

// AdapterLimits are the most that an [Adapter] can have of each thing.
type AdapterLimits struct {
	QueuePairs        int    `json:"queue_pairs"`        // a connection takes one
	QueueDepth        int    `json:"queue_depth"`        // requests in one queue
	CompletionEntries int    `json:"completion_entries"` // in one completion queue
	Regions           int    `json:"regions"`
	RegionBytes       uint64 `json:"region_bytes"` // in one region
	Windows           int    `json:"windows"`
	OutstandingReads  int    `json:"outstanding_reads"` // on one queue pair
}

// Adapters lists the host's RDMA adapters. A host may have none. If the
// libraries are missing or an adapter cannot be opened, the error is a
// *[PathError], and the list has the adapters that can.
func Adapters() ([]Adapter, error) {
	if err := rdmacm.LoadLibraries(); err != nil {
		return nil, newPathError(RDMA, err)
	}
	devices, err := verbs.Devices()
	if errors.Is(err, syscall.ENOSYS) {
		return nil, nil // the kernel's RDMA modules are not loaded
	}
	if err != nil {
		return nil, &PathError{Transport: RDMA, Cause: "the adapters cannot be listed", Err: err}
	}
	var adapters []Adapter
	for _, d := range devices {
		if d.Err == nil {
			adapters = append(adapters, describeAdapter(d))
			continue
		}
		failure := &PathError{Transport: RDMA, Cause: d.Name + " cannot be opened", Err: d.Err}
		if errors.Is(d.Err, fs.ErrPermission) {
			failure.Remedy = "chmod a+rw /dev/infiniband/uverbs*"
		}
		err = failure
	}
	return adapters, err
}

// AdapterFor returns the adapter that has addr, or else the one from which a
// connection to addr would leave. It sends nothing. The error is a *[PathError].
func AdapterFor(addr netip.Addr) (Adapter, error) {
	adapters, err := Adapters()
	for _, want := range [...]netip.Addr{addr, sourceFor(addr)} {
		want = want.Unmap()
		for _, a := range adapters {
			if slices.ContainsFunc(a.Addrs, func(have netip.Addr) bool { return have == want || have.WithZone("") == want }) {
				return a, nil
			}
		}
	}
	if err == nil {
		err = &PathError{
			Transport: RDMA,
			Cause:     fmt.Sprintf("no RDMA adapter serves %v", addr),
			Remedy:    "use an address that `sdpcat devices` lists, or one that is reached from there",
			Err:       syscall.ENODEV,
		}
	}
	return Adapter{}, err
}

// sourceFor asks the routing table, by connecting a UDP socket.
func sourceFor(addr netip.Addr) netip.Addr {
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 9)))
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = c.Close() }()
	return c.LocalAddr().(*net.UDPAddr).AddrPort().Addr()
}

func describeAdapter(d verbs.Device) Adapter {
	a := Adapter{
		Name:     d.Name,
		GUID:     fmt.Sprintf("%04x:%04x:%04x:%04x", d.GUID>>48, uint16(d.GUID>>32), uint16(d.GUID>>16), uint16(d.GUID)),
		Firmware: d.Firmware,
		Limits: AdapterLimits{
			QueuePairs: d.MaxQP, QueueDepth: d.MaxQPWR, CompletionEntries: d.MaxCQE,
			Regions: d.MaxMR, RegionBytes: d.MaxMRSize, Windows: d.MaxMW,
			OutstandingReads: min(d.MaxReadsSent, d.MaxReadsServed),
		},
		SharedReceiveQueue: d.MaxSRQ > 0,
		MemoryWindows:      d.Windows,
	}
	for i, attr := range d.PortAttrs {
		p := AdapterPort{Number: i + 1, Fabric: "infiniband", State: attr.State.String(), MTU: attr.MTU, MaxMessage: int64(attr.MaxMessage)}
		if d.IWARP {
			p.Fabric = "iwarp"
		} else if attr.Ethernet {
			p.Fabric = "roce"
		}
		p.Interfaces = host.PortInterfaces(d.Path, p.Number)
		for _, name := range p.Interfaces {
			p.Addrs = append(p.Addrs, host.InterfaceAddrs(name)...)
		}
		a.Ports, a.Addrs = append(a.Ports, p), append(a.Addrs, p.Addrs...)
	}
	return a
}
