package main

import (
	"errors"
	"regexp"
	"strings"

	"github.com/sdpnet/sdpnet/internal/config"
)

var (
	// RDMA loads its libraries at run time, which a static program cannot do, and its C
	// code needs the system's linker.
	hindersRDMA = regexp.MustCompile(`-static(-pie)?($|[^-\w])|-linkmode[= ]internal`)

	// linkedPackages matches the list that a dry run gives to the linker for one program.
	linkedPackages = regexp.MustCompile(`(?s)importcfg\.link \S+ 'EOF'(.*?)EOF`)
)

// wantsRDMA reports whether b gets the library's C code. Unless the user asks, that
// must not change how any program is linked.
func (b request) wantsRDMA(tc *toolchain) (bool, error) {
	asked, set, err := config.Switch("SDPGO_RDMA")
	flags := strings.Join(append([]string{tc.GOFLAGS, tc.CGO_LDFLAGS}, b.args...), " ")
	switch cgo := tc.CGO_ENABLED == "1"; {
	case asked && !cgo:
		return false, errors.New("SDPGO_RDMA is on, but RDMA needs cgo: set CGO_ENABLED=1, and install a C compiler")
	case set || err != nil:
		return asked, err
	case !cgo || hindersRDMA.MatchString(flags):
		return false, nil
	case !strings.Contains(flags, "netgo"):
		return true, nil // package net itself links the C library
	}
	programs := linkedPackages.FindAllString(b.dryRun("-a"), -1)
	for _, packages := range programs {
		if strings.Contains(packages, "packagefile net=") && !strings.Contains(packages, "packagefile runtime/cgo=") {
			return false, nil
		}
	}
	return programs != nil, nil
}
