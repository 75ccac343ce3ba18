package sdpnet

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/meter"
	"github.com/sdpnet/sdpnet/internal/setup"
)

// Options tune a [Dialer] or a [ListenConfig]. The zero value is the default.
type Options struct {
	// Transports, if not empty, narrows what the network allows, as
	// SDPNET_TRANSPORTS does. The order does not matter.
	Transports []Transport

	// Logger receives each choice of path, at debug level. If it is nil, nothing
	// is logged unless SDPNET_DEBUG is 1.
	Logger *slog.Logger

	// UpgradeUnix lets the "unix" network use shared memory when both ends set
	// it. Plain clients are still served, and the socket file's permissions
	// still decide who connects. An upgraded connection is not a *net.UnixConn,
	// so it passes no descriptors or credentials.
	UpgradeUnix bool

	// HandshakeTimeout is how long a dial waits for a fast path's peer before it
	// goes on to TCP. The default is SDPNET_HANDSHAKE_TIMEOUT, or else 300 ms. It
	// is never over a quarter of the time that the dial has left.
	HandshakeTimeout time.Duration

	// RDMAAnyAddress makes a "tcp" dial try RDMA toward any address, not only
	// toward on-link and private ones.
	RDMAAnyAddress bool

	// ZeroCopy chooses how large writes travel over RDMA.
	ZeroCopy ZeroCopyMode

	// ZeroCopyThreshold is the smallest write that may go uncopied. Zero leaves
	// it to the mode.
	ZeroCopyThreshold int

	// SharedReceiveQueue makes RDMA connections draw on one pool of receive
	// buffers for each adapter, where the adapter can.
	SharedReceiveQueue bool

	// InlineLimit caps the size of RDMA sends that are copied into the work
	// request. Zero means the adapter's limit, and a negative value means none.
	InlineLimit int

	// LossTimeout is about how long this end of a direct RDMA connection rides out
	// lost packets before it fails with ETIMEDOUT. The default is
	// SDPNET_LOSS_TIMEOUT, or else 4 s. An adapter can only halve or double that, so
	// the nearest such time is used. A lost packet may wait a seventh of it.
	LossTimeout time.Duration

	// TrafficClass is the type-of-service byte of RDMA packets: four times the
	// DSCP. The default is SDPNET_TRAFFIC_CLASS, or else the TCP socket's IP_TOS.
	// Set it at both ends: the one that connects the queue pair decides.
	TrafficClass uint8
}

// ZeroCopyMode says whether large RDMA writes skip the copy, and how.
type ZeroCopyMode uint8

// The zero-copy modes.
const (
	ZeroCopyAuto  ZeroCopyMode = iota // as SDPNET_ZEROCOPY says, or else where it should win
	ZeroCopyRead                      // the receiver reads from the writer's buffer
	ZeroCopyWrite                     // the sender writes into the reader's buffer
	ZeroCopyOff                       // always copy
)

var zeroCopyNames = []string{"auto", "read", "write", "off"}

// String returns the mode's name in SDPNET_ZEROCOPY.
func (m ZeroCopyMode) String() string { return zeroCopyNames[min(m, ZeroCopyOff)] }

const defaultHandshakeTimeout = 300 * time.Millisecond

// settings are the options of one call, with the environment applied.
type settings struct {
	setup.Config
	offered transportSet // by the network
	allowed transportSet // of those, by the options and the environment
}

func (o *Options) resolve(offered transportSet) (*settings, error) {
	s := &settings{offered: offered, allowed: offered, Config: setup.Config{
		Log:                o.logger(),
		HandshakeTimeout:   cmp.Or(max(o.HandshakeTimeout, 0), defaultHandshakeTimeout),
		AnyAddress:         o.RDMAAnyAddress,
		ZeroCopy:           setup.ZeroCopy(min(o.ZeroCopy, ZeroCopyOff)),
		ZeroCopyThreshold:  max(o.ZeroCopyThreshold, 0),
		SharedReceiveQueue: o.SharedReceiveQueue || os.Getenv("SDPNET_SRQ") == "1",
		InlineLimit:        o.InlineLimit,
		LossTimeout:        max(o.LossTimeout, 0),
		TrafficClass:       o.TrafficClass,
	}}
	if len(o.Transports) > 0 {
		var set transportSet
		for _, t := range o.Transports {
			set |= 1 << t
		}
		s.allowed &= set
	}
	if list := os.Getenv("SDPNET_TRANSPORTS"); list != "" {
		var set transportSet
		for name := range strings.SplitSeq(list, ",") {
			var t Transport
			if name = strings.TrimSpace(name); t.UnmarshalText([]byte(name)) != nil || t == Other {
				return nil, fmt.Errorf("SDPNET_TRANSPORTS has %q: use a comma list of shm, rdma and tcp", name)
			}
			set |= 1 << t
		}
		s.allowed &= set
	}
	if name := os.Getenv("SDPNET_ZEROCOPY"); name != "" && o.ZeroCopy == ZeroCopyAuto {
		i := slices.Index(zeroCopyNames, name)
		if i < 0 {
			return nil, fmt.Errorf("SDPNET_ZEROCOPY is %q: use auto, read, write or off", name)
		}
		s.ZeroCopy = setup.ZeroCopy(i)
	}
	if o.HandshakeTimeout <= 0 {
		if err := durationFromEnv("SDPNET_HANDSHAKE_TIMEOUT", &s.HandshakeTimeout); err != nil {
			return nil, err
		}
	}
	if o.LossTimeout <= 0 {
		if err := durationFromEnv("SDPNET_LOSS_TIMEOUT", &s.LossTimeout); err != nil {
			return nil, err
		}
	}
	if text := os.Getenv("SDPNET_TRAFFIC_CLASS"); text != "" && o.TrafficClass == 0 {
		class, err := strconv.ParseUint(text, 0, 8)
		if err != nil {
			return nil, fmt.Errorf("SDPNET_TRAFFIC_CLASS is %q: use a number up to 255, such as 104 for DSCP 26", text)
		}
		s.TrafficClass = uint8(class)
	}
	if err := meter.CheckBudget(); err != nil {
		return nil, err
	}
	s.Fallback = s.allowed.has(TCP)
	return s, nil
}

// durationFromEnv sets d if the variable is set.
func durationFromEnv(name string, d *time.Duration) (err error) {
	text := os.Getenv(name)
	if text == "" {
		return nil
	}
	if *d, err = time.ParseDuration(text); err != nil || *d <= 0 {
		return fmt.Errorf("%s is %q: use a positive duration, such as 2s", name, text)
	}
	return nil
}

var (
	silentLogger = slog.New(slog.DiscardHandler)
	debugLogger  = sync.OnceValue(func() *slog.Logger {
		return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	})
)

func (o *Options) logger() *slog.Logger {
	switch {
	case o.Logger != nil:
		return o.Logger
	case os.Getenv("SDPNET_DEBUG") == "1":
		return debugLogger()
	}
	return silentLogger
}
