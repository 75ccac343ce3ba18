//go:build linux

package main

import (
	"net/netip"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestDevicesListsTheRDMAAdapter(t *testing.T) {
	host := testenv.Host(t, "rdma")
	found := decode[[]sdpnet.Adapter](t, sdpcat(t, "devices", host, "-json").output())
	require.Len(t, found, 1)
	assert.Contains(t, found[0].Addrs, netip.MustParseAddr(host))
	assert.DirExists(t, "/sys/class/infiniband/"+found[0].Name+"/ports")
	assert.Contains(t, decode[[]sdpnet.Adapter](t, sdpcat(t, "devices", "-json").output()), found[0])
	assert.Regexp(t, `(?s)`+found[0].Name+`, GUID .* active, .*addresses .*`+host+`.*queue pairs +[1-9]`, sdpcat(t, "devices").output())
}

func TestDevicesWithNone(t *testing.T) {
	if devices, _ := filepath.Glob("/sys/class/infiniband/*"); len(devices) > 0 {
		t.Skip("this machine has an RDMA device")
	}
	p := sdpcat(t, "devices")
	p.status() // 1 if the libraries are missing too
	assert.Empty(t, p.stdout.String())
	assert.Regexp(t, `^sdpcat: .*RDMA.* \(.+\)\n$`, p.stderr.String())

	p = sdpcat(t, "devices", "-json")
	p.status()
	assert.Equal(t, "[]\n", p.stdout.String())
	assert.Equal(t, exitFailure, sdpcat(t, "devices", "127.0.0.1").status())
}

func TestPortCures(t *testing.T) {
	eth, linkLocal := []string{"eth1"}, []netip.Addr{netip.MustParseAddr("fe80::1%eth1")}
	for cure, p := range map[string]sdpnet.AdapterPort{
		"opensm":              {Fabric: "infiniband", State: "init"},
		"ip link set eth1 up": {Fabric: "roce", State: "down", Interfaces: eth},
		"modprobe ib_ipoib":   {Fabric: "infiniband", State: "active"},
		"ip address add":      {Fabric: "roce", State: "active", Interfaces: eth, Addrs: linkLocal},
	} {
		c, addr := portCheck("card0", p)
		assert.Equal(t, statusFail, c.Status, cure)
		assert.Contains(t, c.Remedy, cure)
		assert.False(t, addr.IsValid(), cure)
	}
}
