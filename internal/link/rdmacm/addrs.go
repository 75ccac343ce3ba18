package rdmacm

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
)

// surveyLife is how long a survey is believed if the kernel reports no change.
const surveyLife = time.Second

// survey is what sysfs said of the host's adapters at one time.
type survey struct {
	at         time.Time
	addrs      []netip.Addr // see Addrs
	iwarpAddrs []netip.Addr
	hasIWARP   bool
}

var (
	lastSurvey atomic.Pointer[survey]
	surveying  sync.Mutex // so that a crowd of callers makes one survey
)

func surveyAdapters() *survey {
	surveying.Lock()
	defer surveying.Unlock()
	if s := lastSurvey.Load(); s != nil && time.Since(s.at).Abs() < surveyLife {
		return s
	}
	s := new(survey)
	for _, d := range host.RDMADevices() {
		list := &s.addrs
		if d.IWARP {
			list, s.hasIWARP = &s.iwarpAddrs, true
		}
		for _, a := range d.Addrs {
			if !a.IsLinkLocalUnicast() && !a.IsLoopback() && !slices.Contains(*list, a) {
				*list = append(*list, a)
			}
		}
	}
	s.at = time.Now()
	lastSurvey.Store(s)
	return s
}

// Addrs returns the addresses of the host's active adapters, as they were at
// most a second ago. It leaves out iWARP's, and link-local ones.
func Addrs() []netip.Addr { return slices.Clone(surveyAdapters().addrs) }
