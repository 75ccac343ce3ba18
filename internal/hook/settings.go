package hook

import (
	"context"
	"fmt"
	"strings"

	"github.com/sdpnet/sdpnet/internal/hooked"
	"github.com/sdpnet/sdpnet/internal/setup"
)

type settings struct {
	cfg *setup.Config

	// onlyOurs says that SDPNET_TRANSPORTS leaves out tcp. A *net.TCPConn needs its
	// anchor all the same, so this refuses plain peers and no more.
	onlyOurs bool
}

func resolve(ctx context.Context) (Settings, error) {
	if hooked.IsExempt(ctx) {
		return nil, nil
	}
	cfg, err := setup.Default()
	if err != nil || cfg.Allowed&setup.FastTransports == 0 {
		return nil, err
	}
	s := settings{cfg, !cfg.Fallback}
	cfg.Fallback = true
	return s, nil
}

// refusal explains why a call fails where it would otherwise be left on TCP.
func refusal(misses *setup.Misses) error {
	var reasons []string
	for _, t := range setup.FastOrder {
		reasons = append(reasons, fmt.Sprint(t, ": ", misses[t]))
	}
	return fmt.Errorf("SDPNET_TRANSPORTS leaves out tcp; %s", strings.Join(reasons, "; "))
}
