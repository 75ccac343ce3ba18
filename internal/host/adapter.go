package host

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// PortInterfaces names the network interfaces of a port of the RDMA device in a
// folder of sysfs. On Ethernet its GID table does,
// and on InfiniBand they share its PCI function.
func PortInterfaces(device string, port int) []string {
	var names []string
	table := filepath.Join(device, "ports", strconv.Itoa(port), "gid_attrs", "ndevs")
	// The kernel fills the table from the front, and it may be thousands long.
	for i, gap := 0, 0; gap < 32; i, gap = i+1, gap+1 {
		if name, err := os.ReadFile(filepath.Join(table, strconv.Itoa(i))); err == nil {
			names, gap = append(names, strings.TrimSpace(string(name))), 0
		}
	}
	if len(names) == 0 {
		siblings, _ := filepath.Glob(filepath.Join(device, "device", "net", "*"))
		for _, path := range siblings {
			if index, err := os.ReadFile(filepath.Join(path, "dev_port")); err == nil && strings.TrimSpace(string(index)) == strconv.Itoa(port-1) {
				names = append(names, filepath.Base(path))
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// InterfaceAddrs lists an interface's addresses. A link-local one has its zone.
func InterfaceAddrs(name string) []netip.Addr {
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		return nil // it is in another network namespace
	}
	prefixes, _ := ifi.Addrs()
	var addrs []netip.Addr
	for _, p := range prefixes {
		if prefix, err := netip.ParsePrefix(p.String()); err == nil {
			addr := prefix.Addr()
			if addr.IsLinkLocalUnicast() {
				addr = addr.WithZone(name)
			}
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// RDMADevice is what sysfs says of an RDMA device.
type RDMADevice struct {
	IWARP bool
	Addrs []netip.Addr // of its active ports
}

// RDMADevices lists the host's RDMA devices without opening them.
func RDMADevices() []RDMADevice {
	startsWith := func(path, prefix string) bool {
		text, _ := os.ReadFile(path)
		return strings.HasPrefix(string(text), prefix)
	}
	var devices []RDMADevice
	paths, _ := filepath.Glob("/sys/class/infiniband/*")
	for _, path := range paths {
		d := RDMADevice{IWARP: startsWith(path+"/node_type", "4:")}
		ports, _ := os.ReadDir(path + "/ports")
		for _, entry := range ports {
			port, err := strconv.Atoi(entry.Name())
			if err != nil || !startsWith(path+"/ports/"+entry.Name()+"/state", "4:") {
				continue
			}
			for _, name := range PortInterfaces(path, port) {
				d.Addrs = append(d.Addrs, InterfaceAddrs(name)...)
			}
		}
		devices = append(devices, d)
	}
	return devices
}
