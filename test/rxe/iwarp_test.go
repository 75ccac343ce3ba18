//go:build linux

package rxe

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// Soft-iWARP's connections are TCP connections, and it cannot share a port with ours.
func TestSoftIWARP(t *testing.T) {
	one, two := guests(t)
	_, early := one.serve(t, "peer echo", "")
	addSecondAdapters(t, "siw")
	assert.Contains(t, one.run(t, "sdpcat devices"), "iwarp")

	plain, port := one.serve(t, "peer echo -net plain", "")
	assert.Regexp(t, "connected tcp.*iWARP", two.run(t, "peer dial %s %s:%s", patient, secondAddr, port))
	assert.Equal(t, "100 <nil>", plain.expect("ended"))
	assert.Equal(t, 1, strings.Count(plain.output(), "accepted"), "a plain server sees no handshake of ours")

	_, anchored := one.serve(t, "peer echo", "")
	_, direct := one.serve(t, "peer echo -net rdma", "")
	for _, c := range [][2]string{{"tcp", early}, {"tcp", anchored}, {"rdma", direct}} {
		assert.Contains(t, two.run(t, "peer dial -up -net %s %s %s:%s", c[0], patient, one.addr, c[1]), "connected rdma")
	}
}
