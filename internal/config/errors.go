package config

import (
	"errors"
	"strconv"
	"syscall"
)

// Unavailable says why a fast path could not be had.
type Unavailable struct {
	Cause string

	// Remedy is what cures it, as a command where there is one. If the root of the
	// failure has not been seen, it begins with "check " and says where to look.
	Remedy string

	Err error // what errors.Is should find; may be nil
}

func (u *Unavailable) Error() string {
	s := u.Cause
	if u.Err != nil {
		s += ": " + u.Err.Error()
	}
	if u.Remedy != "" {
		s += " (" + u.Remedy + ")"
	}
	return s
}

func (u *Unavailable) Unwrap() error { return u.Err }

// ErrNoListener says that a lookup found nobody on a port. That may be the
// lookup's fault, so it is not ECONNREFUSED.
var ErrNoListener = errors.New("no listener found")

// Refusal is a listener's reason for turning a dialer away. The numbers are
// part of the wire protocol and of the shared-memory layout.
type Refusal uint8

// The reasons that a listener gives.
const (
	RefusedVersion Refusal = 1 + iota
	RefusedBacklog
	RefusedMemory
	RefusedAddress
	RefusedClosed
	RefusedMalformed
	RefusedLimit
	RefusedUnvisited
	RefusedMTU
)

func (r Refusal) Error() string {
	switch r {
	case RefusedVersion:
		return "connection refused: the listener speaks no common protocol version"
	case RefusedBacklog:
		return "connection refused: the listener's backlog is full"
	case RefusedMemory:
		return "connection refused: the listener has no memory or descriptors for it"
	case RefusedAddress:
		return "connection refused: the listener does not serve that address"
	case RefusedClosed:
		return "connection refused: the listener has closed"
	case RefusedMalformed:
		return "connection refused: the listener could not read the handshake"
	case RefusedLimit:
		return "connection refused: the listener's limit for one peer is reached"
	case RefusedUnvisited:
		return "connection refused: the listener takes another user only if TCP reaches it too"
	case RefusedMTU:
		return "connection refused: the listener takes smaller RDMA packets than this host sends"
	}
	return "connection refused: reason " + strconv.Itoa(int(r))
}

// Unwrap makes every refusal an ECONNREFUSED.
func (Refusal) Unwrap() error { return syscall.ECONNREFUSED }
