package main

import (
	"context"
	"errors"
	"net"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet"
)

// A diagnosis is why something failed, and what to do about it. As in the
// library, the remedy is a cure only if its cause has been seen. Otherwise it
// begins with lookPrefix, and says how to find the cause.
type diagnosis struct{ cause, remedy string }

const lookPrefix = "check "

func (d diagnosis) Error() string { return d.String() }

func (d diagnosis) String() string {
	if d.remedy == "" {
		return d.cause
	}
	return d.cause + " (" + d.remedy + ")"
}

// about fills in the address in a remedy.
func (d diagnosis) about(address string) diagnosis {
	if host, port, err := net.SplitHostPort(address); err == nil {
		d.remedy = strings.NewReplacer(" HOST", " "+host, " PORT", " "+port).Replace(d.remedy)
	}
	return d
}

// diagnose takes the library's word where it has one, and otherwise knows the
// usual reasons that a connection fails.
func diagnose(err error) diagnosis {
	if d, ok := errors.AsType[diagnosis](err); ok {
		return d
	}
	d := diagnosis{cause: err.Error()}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Err != nil {
		d.cause = op.Err.Error()
	}
	if p, ok := errors.AsType[*sdpnet.PathError](err); ok {
		d = diagnosis{p.Cause, p.Remedy}
		if p.Err != nil {
			d.cause += ": " + p.Err.Error()
		}
	}
	switch {
	case d.remedy != "":
	case errors.As(err, new(*net.DNSError)):
		d.remedy = "check the name: getent hosts HOST"
	case errors.Is(err, syscall.ECONNREFUSED):
		d.remedy = "check on that host whether anything listens (ss -ltn sport = PORT), and the firewalls on the way"
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH):
		d.remedy = "check the route (ip route get HOST), and the firewalls on the way"
	case errors.Is(err, syscall.EMFILE):
		d.remedy = "allow more descriptors: ulimit -n 65536"
	case timedOut(err):
		d.remedy = "check whether it is only slow, with a longer -w, and what sdpcat doctor says on that host"
	}
	return d
}

func timedOut(err error) bool {
	timeout, _ := errors.AsType[net.Error](err)
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.ETIMEDOUT) || timeout != nil && timeout.Timeout()
}
