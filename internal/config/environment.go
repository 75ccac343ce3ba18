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
		if text := os.Getenv(v.name); text != "" {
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
	return CheckBudget()
}

// variables are the settings in the environment. apply returns what is wrong with
// the text, as the rest of a sentence, or nothing.
var variables = []struct {
	name  string
	apply func(c *Config, text string) (complaint string)
}{
	{"SDPNET_TRANSPORTS", func(c *Config, text string) string {
		var set TransportSet
		for name := range items(text) {
			t := slices.Index([]string{TCP.String(), SHM.String(), RDMA.String()}, name)
			if t < 0 {
				return fmt.Sprintf("has %q: use a comma list of shm, rdma and tcp", name)
			}
			set |= 1 << t
		}
		c.Allowed &= set
		return ""
	}},
	{"SDPNET_PORTS", func(c *Config, text string) string {
		var ports []PortRange
		for item := range items(text) {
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
	}},
	{"SDPNET_PEERS", func(c *Config, text string) string {
		var peers []netip.Prefix
		for item := range items(text) {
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
	}},
	{"SDPNET_ZEROCOPY", func(c *Config, text string) string {
		if c.ZeroCopy != ZeroCopyAuto {
			return ""
		}
		mode := slices.Index(zeroCopyNames, text)
		if mode < 0 {
			return fmt.Sprintf("is %q: use auto, read, write or off", text)
		}
		c.ZeroCopy = ZeroCopy(mode)
		return ""
	}},
	{"SDPNET_HANDSHAKE_TIMEOUT", func(c *Config, text string) string { return setDuration(&c.HandshakeTimeout, text) }},
	{"SDPNET_LOSS_TIMEOUT", func(c *Config, text string) string { return setDuration(&c.LossTimeout, text) }},
	{"SDPNET_TRAFFIC_CLASS", func(c *Config, text string) string {
		if c.TrafficClass != 0 {
			return ""
		}
		class, err := strconv.ParseUint(text, 0, 8)
		if c.TrafficClass = uint8(class); err != nil {
			return fmt.Sprintf("is %q: use a number up to 255, such as 104 for DSCP 26", text)
		}
		return ""
	}},
	{"SDPNET_SRQ", func(c *Config, text string) string {
		c.SharedReceiveQueue = c.SharedReceiveQueue || text == "1"
		return ""
	}},
	{"SDPNET_DIRECT_FROM_ANY_USER", func(c *Config, text string) string {
		c.DirectFromAnyUser = c.DirectFromAnyUser || text == "1"
		return ""
	}},
	{"SDPNET_RENDEZVOUS", func(c *Config, text string) string {
		c.Rendezvous = cmp.Or(c.Rendezvous, text)
		return ""
	}},
	{"SDPNET_DEBUG", func(c *Config, text string) string {
		if c.Log == nil && text == "1" {
			c.Log = debugLogger()
		}
		return ""
	}},
}

// items yields the parts of a comma list.
func items(list string) func(yield func(string) bool) {
	return func(yield func(string) bool) {
		for item := range strings.SplitSeq(list, ",") {
			if !yield(strings.TrimSpace(item)) {
				return
			}
		}
	}
}

// setDuration leaves a duration alone that the program has set.
func setDuration(d *time.Duration, text string) (complaint string) {
	if *d > 0 {
		return ""
	}
	var err error
	if *d, err = time.ParseDuration(text); err != nil || *d <= 0 {
		return fmt.Sprintf("is %q: use a positive duration, such as 2s", text)
	}
	return ""
}
