package testenv

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
)

// rdmaAddr finds an IPv4 address on an interface that has an RDMA device.
func rdmaAddr() (string, error) {
	if !haveCgo {
		return "", errors.New("the test was built without cgo")
	}
	if addr := os.Getenv("SDPNET_TEST_RDMA_ADDR"); addr != "" {
		return addr, nil
	}
	devices, _ := filepath.Glob("/sys/class/infiniband/*")
	if len(devices) == 0 {
		return "", errors.New("there is no device in /sys/class/infiniband")
	}
	for _, device := range devices {
		for _, name := range interfacesOf(device) {
			if addr := ipv4Of(name); addr != "" {
				return addr, nil
			}
		}
	}
	return "", errors.New("no RDMA device has an interface that is up with an IPv4 address")
}

// interfacesOf names a device's network interfaces. RoCE devices list them in
// their GID tables; InfiniBand and iWARP ones share a PCI function with them.
func interfacesOf(device string) []string {
	var names []string
	gids, _ := filepath.Glob(device + "/ports/*/gid_attrs/ndevs/0")
	for _, path := range gids {
		if name, err := os.ReadFile(path); err == nil {
			names = append(names, strings.TrimSpace(string(name)))
		}
	}
	siblings, _ := filepath.Glob(device + "/device/net/*")
	for _, path := range siblings {
		names = append(names, filepath.Base(path))
	}
	return names
}

func ipv4Of(name string) string {
	ifi, err := net.InterfaceByName(name)
	if err != nil || ifi.Flags&net.FlagUp == 0 {
		return ""
	}
	addrs, _ := ifi.Addrs()
	for _, addr := range addrs {
		if n, ok := addr.(*net.IPNet); ok && n.IP.To4() != nil && !n.IP.IsLoopback() {
			return n.IP.String()
		}
	}
	return ""
}
