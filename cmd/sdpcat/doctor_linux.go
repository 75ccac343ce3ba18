package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// ampleMemlock is enough for a thousand RDMA connections.
const ampleMemlock = 64 << 20

// hostChecks looks at what RDMA needs besides a device. The library stops at
// the first thing that it lacks; this finds the rest in the same run.
func hostChecks() []check {
	return []check{
		buildCheck(),
		libraryCheck("libibverbs.so.1", "apt install libibverbs1 ibverbs-providers, or dnf install libibverbs"),
		libraryCheck("librdmacm.so.1", "apt install librdmacm1, or dnf install librdmacm"),
		memlockCheck(),
	}
}

func buildCheck() check {
	info, ok := debug.ReadBuildInfo()
	if ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) {
		return check{"build", statusFail, "built without cgo, so without RDMA",
			"with a C compiler installed: CGO_ENABLED=1 go install " + info.Path + "@latest"}
	}
	return check{"build", statusOK, version(), ""}
}

// libraryCheck looks where the dynamic loader does.
func libraryCheck(name, remedy string) check {
	for _, dir := range append(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), cachedDirs(name)...) {
		if path := filepath.Join(dir, name); unix.Access(path, unix.R_OK) == nil {
			return check{name, statusOK, path, ""}
		}
	}
	return check{name, statusFail, "not installed", remedy}
}

// cachedDirs returns the directories in which the loader's cache has name, and
// then those that it searches anyway.
func cachedDirs(name string) []string {
	var dirs []string
	cache, _ := os.ReadFile("/etc/ld.so.cache") // musl has none
	for s := range bytes.SplitSeq(cache, []byte{0}) {
		if dir, ok := bytes.CutSuffix(s, []byte("/"+name)); ok {
			dirs = append(dirs, string(dir))
		}
	}
	multiarch, _ := filepath.Glob("/usr/lib/*-linux-*")
	return slices.Concat(dirs, multiarch, []string{"/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/local/lib"})
}

func memlockCheck() check {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return outcomeOf("memlock", "", os.NewSyscallError("getrlimit", err))
	}
	detail := fmt.Sprintf("%d KiB", limit.Cur>>10)
	switch {
	case limit.Cur == unix.RLIM_INFINITY:
		return check{"memlock", statusOK, "unlimited", ""}
	case host.MayLockAnything():
		return check{"memlock", statusOK, detail + ", which CAP_IPC_LOCK overrides", ""}
	case limit.Cur >= ampleMemlock:
		return check{"memlock", statusOK, detail, ""}
	}
	remedy := "sudo prlimit --memlock=unlimited --pid $$, or LimitMEMLOCK=infinity in the systemd unit, or docker run --ulimit memlock=-1"
	if limit.Max >= ampleMemlock {
		remedy = "ulimit -l $(ulimit -Hl)"
	}
	return check{"memlock", statusWarn, detail + ", which limits how many RDMA connections a process can have", remedy}
}

// kernelsView reports whether a socket of this namespace listens on addr. If not,
// local says that the address is ours and that we would have seen one.
func kernelsView(addr netip.AddrPort) (local, listens bool) {
	if route, err := host.Here.RouteTo(addr.Addr()); err != nil || !route.Local {
		return false, false
	}
	if _, err := host.Here.FindListener(addr.Addr(), addr); !errors.Is(err, unix.ENOENT) {
		return err == nil, err == nil
	}
	// A kernel without tcp_diag finds no listener at all, not even our own.
	own, err := net.Listen("tcp", net.JoinHostPort(loopback, "0"))
	if err != nil {
		return false, false
	}
	defer own.Close()
	addr = host.AddrPort(own.Addr())
	_, err = host.Here.FindListener(addr.Addr(), addr)
	return err == nil, false
}

// containerLink describes the interface that c leaves by, if it is of a kind that
// joins containers and the peer has a private address in another namespace.
func containerLink(c net.Conn) string {
	local, remote := host.AddrPort(c.LocalAddr()).Addr().Unmap(), host.AddrPort(c.RemoteAddr()).Addr().Unmap()
	if route, err := host.Here.RouteTo(remote); err != nil || route.Local || !remote.IsPrivate() {
		return ""
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	interfaces, _ := net.Interfaces()
	for _, i := range interfaces {
		addrs, _ := i.Addrs()
		if !slices.ContainsFunc(addrs, func(a net.Addr) bool { n, ok := a.(*net.IPNet); return ok && n.IP.Equal(local.AsSlice()) }) {
			continue
		}
		if info, err := unix.IoctlGetEthtoolDrvinfo(fd, i.Name); err == nil {
			if kind := unix.ByteSliceToString(info.Driver[:]); kind == "veth" || kind == "bridge" {
				return "the " + kind + " " + i.Name
			}
		}
	}
	return ""
}
