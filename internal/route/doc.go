// Package route asks the kernel, over netlink, where a TCP connection would go:
// by which route, and to which listening socket. None of it needs privilege.
package route
