package cm

import (
	"fmt"
	"math/rand/v2"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// firstPort keeps us off the privileged ports, which some servers trust.
const firstPort = 1024

// portPool gives a listener's shared-memory connections source ports that none
// of its other connections has. They come from outside the kernel's ephemeral
// range, where TCP clients are not. When those run out, real ports are bound.
type portPool struct {
	low, high int // the ephemeral range
	own       uint16

	mu    sync.Mutex
	next  int
	spare int
	used  [1 << 16 / 64]uint64
	bound map[uint16]int // the socket that holds each real port
}

func newPortPool(own uint16) *portPool {
	p := &portPool{low: 32768, high: 60999, own: own, next: firstPort + rand.N(16<<10)}
	if b, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range"); err == nil {
		_, _ = fmt.Sscan(string(b), &p.low, &p.high) // or keep the kernel's default
	}
	p.low = max(p.low, firstPort)
	p.high = max(p.high, p.low)
	p.spare = 1<<16 - firstPort - (p.high - p.low + 1) - 1 // less our own
	return p
}

func (p *portPool) take() (uint16, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.spare <= 0 {
		return p.bindReal()
	}
	for {
		switch p.next++; {
		case p.next >= 1<<16:
			p.next = firstPort - 1
		case p.next >= p.low && p.next <= p.high:
			p.next = p.high
		case p.next != int(p.own) && p.used[p.next/64]&(1<<(p.next%64)) == 0:
			p.used[p.next/64] |= 1 << (p.next % 64)
			p.spare--
			return uint16(p.next), true
		}
	}
}

func (p *portPool) bindReal() (uint16, bool) {
	// A dual-stack wildcard holds the port for every address.
	var sa unix.Sockaddr = &unix.SockaddrInet6{}
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	} else {
		sa = &unix.SockaddrInet4{}
		if fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
			return 0, false
		}
	}
	var port uint16
	if unix.Bind(fd, sa) == nil {
		switch sa, _ := unix.Getsockname(fd); sa := sa.(type) {
		case *unix.SockaddrInet4:
			port = uint16(sa.Port)
		case *unix.SockaddrInet6:
			port = uint16(sa.Port)
		}
	}
	if port == 0 || p.used[port/64]&(1<<(port%64)) != 0 {
		unix.Close(fd)
		return 0, false
	}
	if p.bound == nil {
		p.bound = map[uint16]int{}
	}
	p.bound[port] = fd
	return port, true
}

func (p *portPool) give(port uint16) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if fd, real := p.bound[port]; real {
		delete(p.bound, port)
		unix.Close(fd)
		return
	}
	p.used[port/64] &^= 1 << (port % 64)
	p.spare++
}
