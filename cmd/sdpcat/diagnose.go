package main

import (
	"context"
	"errors"
	"net"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet"
)

// A diagnosis is why something failed, and what cures it.
type diagnosis struct{ cause, remedy string }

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
	timeout, _ := errors.AsType[net.Error](err)
	switch {
	case d.remedy != "":
	case errors.As(err, new(*net.DNSError)):
		d.remedy = "check the name with: getent hosts HOST"
	case errors.Is(err, syscall.ECONNREFUSED):
		d.remedy = "start the server, or to test: sdpcat bench -l PORT"
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH):
		d.remedy = "check the route with: ip route get HOST"
	case errors.Is(err, syscall.EMFILE):
		d.remedy = "allow more descriptors: ulimit -n 65536"
	case errors.Is(err, context.DeadlineExceeded), timeout != nil && timeout.Timeout():
		d.remedy = "check the firewall, and on the other host run: sdpcat doctor"
	}
	return d
}
