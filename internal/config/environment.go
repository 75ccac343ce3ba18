package config

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const defaultHandshakeTimeout = 300 * time.Millisecond

// Silent is the logger of a program that has asked for none.
var Silent = slog.New(slog.DiscardHandler)

var debugLogger = sync.OnceValue(func() *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
})

// Default returns the settings of the network "tcp" for a program that sets no options.
func Default() (*Config, error) {
	c := &Config{Offered: AllTransports, Allowed: AllTransports}
	return c, c.ApplyEnvironment()
}

// ApplyEnvironment completes c, which holds a program's options, from the
// environment and the defaults.
func (c *Config) ApplyEnvironment() error {
	for _, v := range variables {
		if text := lookUp(v.name); text != "" {
			if want := v.apply(c, text); want != "" {
				return fmt.Errorf("%s %s", v.name, want)
			}
		}
	}
	if c.Log == nil {
		c.Log = Silent
	}
	if c.HandshakeTimeout <= 0 {
		c.HandshakeTimeout = defaultHandshakeTimeout
	}
	c.Moves = Moves(moves.Load())
	c.Fallback = c.Allowed.Has(TCP)
	return nil
}

// variables are the settings in the environment. apply returns what is wrong with
// the value, as the rest of a sentence, or nothing.
var variables = []struct {
	name  string
	apply func(c *Config, v value) (complaint string)
}{
	{"SDPNET_TRANSPORTS", applyTransports},
	{"SDPNET_PORTS", applyPorts},
	{"SDPNET_PEERS", applyPeers},
	{"SDPNET_ZEROCOPY", applyZeroCopy},
	{"SDPNET_HANDSHAKE_TIMEOUT", func(c *Config, v value) string { return setDuration(&c.HandshakeTimeout, v) }},
	{"SDPNET_LOSS_TIMEOUT", func(c *Config, v value) string { return setDuration(&c.LossTimeout, v) }},
	{"SDPNET_TRAFFIC_CLASS", applyTrafficClass},
	{"SDPNET_SRQ", func(c *Config, v value) string { return turnOn(&c.SharedReceiveQueue, v) }},
	{"SDPNET_DIRECT_FROM_ANY_USER", func(c *Config, v value) string { return turnOn(&c.DirectFromAnyUser, v) }},
	{"SDPNET_RENDEZVOUS", applyRendezvous},
	{"SDPNET_DEBUG", applyDebug},

	// Others read these where they need them, and rely on this check.
	{statsVariable, func(_ *Config, v value) string { return turnOn(new(bool), v) }},
	{budgetVariable, checkMebibytes},
	{rdmaBudgetVariable, checkMebibytes},
}

const statsVariable = "SDPNET_STATS"

// AlwaysListed reports whether sdpcat is to reach this process even while all its
// connections are plain.
func AlwaysListed() bool {
	on, _ := lookUp(statsVariable).boolean()
	return on
}

func applyTransports(c *Config, v value) string {
	if all, ok := v.allOrNone(); ok {
		if !all {
			c.Allowed &= 1 << TCP
		}
		return ""
	}
	var set TransportSet
	for _, name := range v.items() {
		var t Transport
		if t.UnmarshalText([]byte(name)) != nil {
			return fmt.Sprintf("has %q: use a comma list of shm, rdma and tcp, or off", name)
		}
		set |= 1 << t
	}
	c.Allowed &= set
	return ""
}

func applyPorts(c *Config, v value) string {
	if all, ok := v.allOrNone(); ok && v != "1" {
		if !all {
			c.Ports = append(c.Ports, nil)
		}
		return ""
	}
	var ports []PortRange
	for _, item := range v.items() {
		first, last, isRange := strings.Cut(item, "-")
		if !isRange {
			last = first
		}
		from, err1 := strconv.ParseUint(first, 10, 16)
		to, err2 := strconv.ParseUint(last, 10, 16)
		if err1 != nil || err2 != nil || from > to {
			return fmt.Sprintf("has %q: use a comma list of ports and ranges, such as 2379,8000-8099", item)
		}
		ports = append(ports, PortRange{uint16(from), uint16(to)})
	}
	c.Ports = append(c.Ports, ports)
	return ""
}

func applyPeers(c *Config, v value) string {
	if all, ok := v.allOrNone(); ok {
		if !all {
			c.Peers = append(c.Peers, nil)
		}
		return ""
	}
	var peers []netip.Prefix
	for _, item := range v.items() {
		prefix, err := netip.ParsePrefix(item)
		if addr, addrErr := netip.ParseAddr(item); addrErr == nil {
			prefix, err = addr.Prefix(addr.BitLen())
		}
		if err != nil {
			return fmt.Sprintf("has %q: use a comma list of prefixes and addresses, such as 10.1.0.0/16,::1", item)
		}
		peers = append(peers, prefix)
	}
	c.Peers = append(c.Peers, peers)
	return ""
}

func applyZeroCopy(c *Config, v value) string {
	on, isBoolean := v.boolean()
	switch mode := slices.Index(zeroCopyNames, v.word()); {
	case c.ZeroCopy != ZeroCopyAuto, on:
	case isBoolean:
		c.ZeroCopy = ZeroCopyOff
	case mode >= 0:
		c.ZeroCopy = ZeroCopy(mode)
	default:
		return fmt.Sprintf("is %q: use auto, read, write or off", v)
	}
	return ""
}

func applyTrafficClass(c *Config, v value) string {
	if c.TrafficClass != 0 || v.isOff() {
		return ""
	}
	class, err := strconv.ParseUint(v.word(), 0, 8)
	if err != nil {
		return fmt.Sprintf("is %q: use a number up to 255, such as 104 for DSCP 26", v)
	}
	c.TrafficClass = uint8(class)
	return ""
}

func applyRendezvous(c *Config, v value) string {
	switch on, isBoolean := v.boolean(); {
	case on:
		return fmt.Sprintf("is %q: use the path of a directory, or off", v)
	case !isBoolean:
		c.Rendezvous = cmp.Or(c.Rendezvous, string(v))
	}
	return ""
}

func applyDebug(c *Config, v value) string {
	var on bool
	complaint := turnOn(&on, v)
	if on && c.Log == nil {
		c.Log = debugLogger()
	}
	return complaint
}

// setDuration leaves a duration alone that the program has set.
func setDuration(d *time.Duration, v value) (complaint string) {
	if *d > 0 || v.isOff() {
		return ""
	}
	var err error
	if *d, err = time.ParseDuration(v.word()); err != nil || *d <= 0 {
		return fmt.Sprintf("is %q: use a positive duration, such as 2s", v)
	}
	return ""
}

// turnOn leaves a setting on that the program has turned on.
func turnOn(setting *bool, v value) (complaint string) {
	on, ok := v.boolean()
	if !ok {
		return fmt.Sprintf("is %q: use on or off", v)
	}
	*setting = *setting || on
	return ""
}

func checkMebibytes(_ *Config, v value) (complaint string) {
	if _, ok := v.mebibytes(); !ok && !v.isOff() {
		return fmt.Sprintf("is %q: use a whole number of MiB", v)
	}
	return ""
}
