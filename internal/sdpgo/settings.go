package sdpgo

import (
	"context"
	"fmt"
	"strings"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/sdpgo/bridge"
)

type settings struct {
	cfg *config.Config

	// onlyOurs says that SDPNET_TRANSPORTS leaves out tcp. A *net.TCPConn needs its
	// anchor all the same, so this refuses plain peers and no more.
	onlyOurs bool
}

func resolve(ctx context.Context) (Settings, error) {
	if bridge.IsExempt(ctx) {
		return nil, nil
	}
	cfg, err := config.Default()
	if err != nil || cfg.Allowed&config.FastTransports == 0 {
		return nil, err
	}
	s := settings{cfg, !cfg.Fallback}
	cfg.Fallback = true
	return s, nil
}

// refusal explains why a call fails where it would otherwise be left on TCP.
func refusal(misses *config.Misses) error {
	var reasons []string
	for _, t := range config.FastOrder {
		reasons = append(reasons, fmt.Sprint(t, ": ", misses[t]))
	}
	return fmt.Errorf("SDPNET_TRANSPORTS leaves out tcp; %s", strings.Join(reasons, "; "))
}
