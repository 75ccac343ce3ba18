package config

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	onWords  = []string{"1", "true", "True", "TRUE", " yes ", "Y", "on", "On\r", "enabled", `"true"`}
	offWords = []string{"false", "False", " no", "N", "off", "OFF ", "disabled", "none", "'off'"}
)

func withSetting(t *testing.T, name, text string) *Config {
	t.Setenv(name, text)
	c, err := Default()
	require.NoError(t, err)
	return c
}

func TestSettingsAsPeopleTypeThem(t *testing.T) {
	peer := netip.MustParseAddr("fd00::a")
	transports := func(c *Config) any { return c.Allowed.String() }
	ports := func(c *Config) any { return fmt.Sprint(c.ExcludedPort(80) == nil, c.ExcludedPort(8050) == nil) }
	peers := func(c *Config) any { return c.ExcludedPeer(peer) == nil }
	zeroCopy := func(c *Config) any { return c.ZeroCopy }
	for _, c := range []struct {
		name  string
		texts []string
		get   func(*Config) any
		want  any
	}{
		{"SDPNET_TRANSPORTS", append(offWords, "0", "TCP", " tcp ", "tcp,"), transports, "tcp"},
		{"SDPNET_TRANSPORTS", append(onWords, "all", " "), transports, "shm,rdma,tcp"},
		{"SDPNET_TRANSPORTS", []string{"SHM, Tcp", "tcp shm"}, transports, "shm,tcp"},
		{"SDPNET_PORTS", []string{"2379, 8000 - 8099", "2379 8050,"}, ports, "false true"},
		{"SDPNET_PORTS", append(offWords, "1"), ports, "false false"},
		{"SDPNET_PORTS", []string{"on", "ALL"}, ports, "true true"},
		{"SDPNET_PEERS", append(onWords, "10.0.0.0/8 FD00::/8", " FD00::A ,"), peers, true},
		{"SDPNET_PEERS", offWords, peers, false},
		{"SDPNET_ZEROCOPY", append(offWords, "0"), zeroCopy, ZeroCopyOff},
		{"SDPNET_ZEROCOPY", append(onWords, "Auto"), zeroCopy, ZeroCopyAuto},
		{"SDPNET_ZEROCOPY", []string{" READ"}, zeroCopy, ZeroCopyRead},
		{"SDPNET_HANDSHAKE_TIMEOUT", []string{"2S", " 2 s "}, func(c *Config) any { return c.HandshakeTimeout }, 2 * time.Second},
		{"SDPNET_LOSS_TIMEOUT", []string{"500MS"}, func(c *Config) any { return c.LossTimeout }, time.Second / 2},
		{"SDPNET_TRAFFIC_CLASS", []string{" 104", "0X68"}, func(c *Config) any { return c.TrafficClass }, uint8(104)},
		{"SDPNET_RENDEZVOUS", []string{" /run/My Dir "}, func(c *Config) any { return c.Rendezvous }, "/run/My Dir"},
		{"SDPNET_SRQ", onWords, func(c *Config) any { return c.SharedReceiveQueue }, true},
		{"SDPNET_DIRECT_FROM_ANY_USER", onWords, func(c *Config) any { return c.DirectFromAnyUser }, true},
		{"SDPNET_DEBUG", onWords, func(c *Config) any { return c.Log != Silent }, true},
		{"SDPNET_STATS", onWords, func(*Config) any { return AlwaysListed() }, true},
		{"SDPNET_RDMA_BUFFER_MIB", []string{" 2 ", "2 MiB"}, func(*Config) any { return fmt.Sprint(RDMABudget()) }, "2097152 true"},
	} {
		t.Run(c.name, func(t *testing.T) {
			for _, text := range c.texts {
				assert.Equal(t, c.want, c.get(withSetting(t, c.name, text)), "%q", text)
			}
		})
	}
}

func TestOffLeavesTheOtherVariablesAtTheirDefaults(t *testing.T) {
	for _, v := range variables {
		switch v.name {
		case "SDPNET_TRANSPORTS", "SDPNET_PORTS", "SDPNET_PEERS", "SDPNET_ZEROCOPY":
			continue
		}
		t.Run(v.name, func(t *testing.T) {
			want := withSetting(t, v.name, "")
			for _, text := range offWords {
				assert.Equal(t, want, withSetting(t, v.name, text), "%q", text)
				_, set := RDMABudget()
				assert.False(t, set || AlwaysListed())
			}
		})
	}
}

func TestValueThatMeansNothingIsNamed(t *testing.T) {
	for _, v := range variables {
		texts := []string{"maybe", ","}
		if v.name == "SDPNET_RENDEZVOUS" {
			texts = []string{"on"}
		}
		t.Run(v.name, func(t *testing.T) {
			for _, text := range texts {
				t.Setenv(v.name, text)
				_, err := Default()
				assert.ErrorContains(t, err, v.name)
				assert.ErrorContains(t, err, `"`+text+`"`)
			}
		})
	}
}
