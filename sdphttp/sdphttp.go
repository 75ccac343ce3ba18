// Package sdphttp gives net/http clients sdpnet's connections. It is apart from
// package sdpnet so that other programs do not link net/http.
package sdphttp

import (
	"net/http"
	"time"

	"github.com/sdpnet/sdpnet"
)

// Transport returns a new transport that has the usual settings of
// [http.DefaultTransport], and dials with d, or with the usual timeouts if d is nil.
// Unlike a bare http.Transport with a DialContext, it still speaks HTTP/2.
func Transport(d *sdpnet.Dialer) *http.Transport {
	if d == nil {
		d = &sdpnet.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}
	}
	t := usual.Clone()
	t.DialContext = d.DialContext
	return t
}

// usual is the default transport, taken before main can replace it with a wrapper.
var usual = func() *http.Transport {
	if t, ok := http.DefaultTransport.(*http.Transport); ok {
		return t
	}
	return &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true}
}()
