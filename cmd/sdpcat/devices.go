package main

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/sdpnet/sdpnet"
)

const devicesHelp = `Usage: sdpcat devices [flags] [ADDRESS]

Lists the RDMA adapters with their ports, addresses and limits. Given an IP
address, it shows the adapter that has it or would be used to reach it.

Examples:
  sdpcat devices
  sdpcat devices -json 10.0.0.2
`

func runDevices(args []string) error {
	fs := newFlagSet(devicesHelp)
	asJSON := fs.Bool("json", false, "print the list as JSON")
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	var (
		adapters []sdpnet.Adapter
		listErr  error // the adapters that could be opened are shown first
	)
	if len(operands) == 0 {
		adapters, listErr = sdpnet.Adapters()
	} else {
		ip, err := netip.ParseAddr(operands[0])
		if err != nil || len(operands) > 1 {
			return usagef("want one IP address at most")
		}
		a, err := sdpnet.AdapterFor(ip)
		if err != nil {
			return err
		}
		adapters = append(adapters, a)
	}

	switch {
	case *asJSON:
		err = printJSON(append([]sdpnet.Adapter{}, adapters...))
	case len(adapters) == 0 && listErr == nil:
		logf("%v", whyNoAdapter())
	default:
		err = writeAdapters(os.Stdout, adapters)
	}
	return cmp.Or(listErr, err)
}

func writeAdapters(w io.Writer, adapters []sdpnet.Adapter) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for i, a := range adapters {
		if i > 0 {
			fmt.Fprintln(t)
		}
		fmt.Fprintf(t, "%s, GUID %s, firmware %s\n", a.Name, a.GUID, cmp.Or(a.Firmware, "unknown"))
		for _, p := range a.Ports {
			fmt.Fprintf(t, "  port %d\t%s, %s, MTU %d, messages up to %d bytes\n", p.Number, p.State, p.Fabric, p.MTU, p.MaxMessage)
			fmt.Fprintf(t, "    interfaces\t%s\n    addresses\t%s\n", list(p.Interfaces), list(p.Addrs))
		}
		l := a.Limits
		fmt.Fprintf(t, "  queue pairs\t%d, with %d requests and %d outstanding reads each\n", l.QueuePairs, l.QueueDepth, l.OutstandingReads)
		fmt.Fprintf(t, "  completion queues\t%d entries each\n", l.CompletionEntries)
		size := "any size"
		if l.RegionBytes < 1<<63 {
			size = fmt.Sprintf("up to %d MiB", l.RegionBytes>>20)
		}
		fmt.Fprintf(t, "  regions\t%d, of %s\n", l.Regions, size)
		windows := "no"
		if a.MemoryWindows {
			windows = fmt.Sprint(l.Windows)
		}
		fmt.Fprintf(t, "  memory windows\t%s\n", windows)
		fmt.Fprintf(t, "  shared receive queue\t%s\n", map[bool]string{true: "yes", false: "no"}[a.SharedReceiveQueue])
	}
	return t.Flush()
}

func list[T any](items []T) string {
	return cmp.Or(strings.TrimSuffix(strings.TrimPrefix(fmt.Sprint(items), "["), "]"), "none")
}

func whyNoAdapter() diagnosis {
	if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) > 0 {
		return diagnosis{
			"the kernel has " + devices[0].Name() + ", but libibverbs cannot use it",
			"apt install ibverbs-providers; modprobe ib_uverbs; in a container, pass /dev/infiniband in",
		}
	}
	return diagnosis{
		"this host has no RDMA device",
		"load the card's driver, or add Soft-RoCE: modprobe rdma_rxe; rdma link add rxe0 type rxe netdev INTERFACE",
	}
}

// adapterChecks checks the devices and their ports. It also returns an address
// of each port that is fit for use.
func adapterChecks() (checks []check, addrs []netip.Addr) {
	adapters, err := sdpnet.Adapters()
	if err == nil && len(adapters) == 0 {
		err = whyNoAdapter()
	}
	var names []string
	for _, a := range adapters {
		names = append(names, a.Name)
		for _, p := range a.Ports {
			c, addr := portCheck(a.Name, p)
			if checks = append(checks, c); addr.IsValid() {
				addrs = append(addrs, addr)
			}
		}
	}
	return slices.Insert(checks, 0, outcomeOf("devices", list(names), err)), addrs
}

func portCheck(adapter string, p sdpnet.AdapterPort) (check, netip.Addr) {
	c, ifname := check{Name: fmt.Sprintf("%s port %d", adapter, p.Number), Status: statusFail}, "INTERFACE"
	if len(p.Interfaces) > 0 {
		ifname = p.Interfaces[0]
	}
	usable := slices.IndexFunc(p.Addrs, netip.Addr.IsGlobalUnicast)
	switch {
	case p.State == "init" && p.Fabric == "infiniband":
		c.Detail, c.Remedy = "its link is up, but no subnet manager has set it up", "on one host of the fabric: systemctl start opensm"
	case p.State != "active":
		c.Detail, c.Remedy = "its state is "+p.State, "check the cable, and: ip link set "+ifname+" up"
	case len(p.Interfaces) == 0 && p.Fabric == "infiniband":
		c.Detail, c.Remedy = "it has no network interface", "modprobe ib_ipoib"
	case usable < 0:
		c.Detail, c.Remedy = "it has no IP address to listen on", "ip address add ADDRESS/PREFIX dev "+ifname
	default:
		c.Status, c.Detail = statusOK, fmt.Sprintf("active, %s, MTU %d, %s", p.Fabric, p.MTU, list(p.Addrs))
		return c, p.Addrs[usable]
	}
	return c, netip.Addr{}
}

// firstRDMAAddr returns an address on which RDMA should work, or why there is none.
func firstRDMAAddr() (netip.Addr, error) {
	checks, addrs := adapterChecks()
	if len(addrs) > 0 {
		return addrs[0], nil
	}
	if devices := checks[0]; devices.Status == statusFail {
		return netip.Addr{}, diagnosis{devices.Detail, devices.Remedy}
	}
	return netip.Addr{}, diagnosis{"no RDMA port is active and has an address", "see sdpcat doctor"}
}
